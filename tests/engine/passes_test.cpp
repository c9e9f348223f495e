// That each pass does its job. compiler_test.cpp checks that none changes results.

#include "passes/passes.h"

#include <gtest/gtest.h>

#include "ir/text.h"
#include "step/step.h"
#include "support.h"

namespace tremula {
namespace {

const Target kTwoCores{.vectors = Target::Vectors::Avx2, .threads = 2};

Program small_layer(int64_t samples, bool centred) {
  Program program;
  Builder b(program);
  Value w = b.read(b.declare("w", {DType::F32, {8, 8}}));
  Value x = b.input({DType::F32, {samples, 8}});
  Value y = b.contract(x, w, {{{0}, {1}}, {{1}, {2}}, {{0}, {2}}}, x->shape());
  if (centred) y = b.apply(Fn::Sub, {y, b.broadcast(b.reduce(y, {0}), y->shape(), {1})});
  program.main.results = {b.contract(x, y, {{{0}, {1}}, {{0}, {2}}, {{1}, {2}}}, w->shape())};
  return program;
}

Program accumulating(int64_t steps, bool centred) {
  return build_step(small_layer(4, centred),
                    {.accumulation = steps, .weights = {{0, 0}}, .optimizer = {.groups = {{}}}});
}

TEST(Simplify, MergesEqualNodesAndDropsNoOps) {
  EXPECT_EQ(to_text(simplify(parse(R"(input f32[2,3]
    %0 = input f32[2,3] ()
    %1 = transpose f32[3,2] (%0) axes=[1,0]
    %2 = transpose f32[2,3] (%1) axes=[1,0]
    %3 = exp f32[2,3] (%0)
    %4 = exp f32[2,3] (%2)
    %5 = add f32[2,3] (%3, %4)
    yield (%5))"))),
            to_text(parse(R"(input f32[2,3]
    %0 = input f32[2,3] ()
    %1 = exp f32[2,3] (%0)
    %2 = add f32[2,3] (%1, %1)
    yield (%2))")));
}

TEST(Simplify, SettlesWhatDependsOnlyOnSizes) {
  const Program simple = simplify(parse(R"(input f32[]
    input f32[3]
    %0 = input f32[] ()
    %1 = constant f32[] () scalar=8
    %2 = constant f32[] () scalar=6
    %3 = div f32[] (%0, %1)
    %4 = div f32[] (%0, %2)
    %5 = input f32[3] () id=1
    %6 = pad f32[3] (%5) offsets=[0] steps=[1]
    %7 = constant i64[] () scalar=4
    %8 = check f32[] (%7) limit=5
    %9 = check f32[] (%7) limit=4
    yield (%3, %4, %6))"));
  EXPECT_TRUE(simple.main.results[0]->is(Fn::Mul));
  EXPECT_TRUE(is_splat(simple.main.results[0]->operands[1], 0.125));
  EXPECT_TRUE(simple.main.results[1]->is(Fn::Div));
  EXPECT_EQ(count_nodes(simple, Op::Pad), 0);
  EXPECT_EQ(count_nodes(simple, Op::Check), 1);
}

TEST(WidenSums, LeavesSumsThatKernelsMakeInBlocks) {
  auto is_widened = [](const Dims& shape) {
    Program program;
    Builder b(program);
    program.main.results = {b.reduce(b.input({DType::F32, shape}), sequence(std::ssize(shape)))};
    return widen_sums(program).has_value();
  };
  EXPECT_FALSE(is_widened({1, 1 << 20}));
  EXPECT_FALSE(is_widened({1000, 1000}));
  EXPECT_TRUE(is_widened({1 << 21}));
  EXPECT_TRUE(is_widened({1 << 17, 2}));
}

TEST(FoldBatches, RemovesTheAccumulationLoopEvenIfSamplesMix) {
  for (bool centred : {false, true}) {
    const Program folded = fold_batches(accumulating(6, centred), 1 << 20);
    EXPECT_EQ(count_nodes(folded, Op::Loop), 0);
    EXPECT_EQ(count_nodes(folded, Op::Contract), 2);
  }
}

TEST(FoldBatches, KeepsMemoryWithinItsBudget) {
  const Program program = accumulating(6000, false);
  auto arena = [&](int64_t budget) {
    const CompileOptions options{.fold_budget_bytes = budget, .tile_samples = false};
    return Executable(borrowed(program), std::make_shared<State>(), options).plan().arena_bytes();
  };
  for (const int64_t budget : {4 << 10, 64 << 10, 512 << 10}) {
    EXPECT_LE(arena(budget), budget);
    EXPECT_GT(arena(int64_t{1} << 30), budget);  // so it is the budget that holds it back
  }
}

TEST(TileSamples, TilesOnlyIndependentSamples) {
  EXPECT_EQ(count_nodes(tile_samples(small_layer(64, false), kTwoCores).value(), Op::Loop), 1);
  EXPECT_FALSE(tile_samples(small_layer(64, true), kTwoCores));
}

TEST(Passes, CopyNoProgramThatTheyLeaveAsItIs) {
  const Program program = accumulating(3, true);
  const CompileOptions options{.target = kTwoCores};
  std::vector<std::string_view> copying;
  for (const Pass& pass : all_passes()) {
    if (pass.run(program, options)) copying.push_back(pass.name);
  }
  EXPECT_EQ(copying, (std::vector<std::string_view>{"fold", "simplify", "choose_layouts"}));
}

TEST(Passes, FindWorkThatLiesOnlyInALoop) {
  Program program;
  Builder b(program);
  Value x = b.input({DType::F32, {3, 1 << 20}});
  program.main.results = b.loop(3, {}, {Yield::Sum}, [&](Value counter, const Values&) {
    return Values{b.reduce(b.piece(x, counter), {0, 1})};
  });
  EXPECT_EQ(count_nodes(split_reductions(program, kTwoCores).value(), Op::Reduce), 2);
}

TEST(Fusion, PutsBiasAndActivationInTheContraction) {
  Program program;
  Builder b(program);
  auto weight = [&](const char* name, Dims shape) {
    return b.read(b.declare(name, {DType::F32, std::move(shape)}));
  };
  Value y = b.contract(b.input({DType::F32, {6, 40}}), weight("w", {40, 64}),
                       {{{0}, {1}}, {{1}, {2}}, {{0}, {2}}}, {6, 64});
  y = b.apply(Fn::Add, {y, b.broadcast(weight("bias", {64}), y->shape(), {1})});
  program.main.results = {b.apply(Fn::Tanh, {y})};
  const Executable executable(borrowed(program), std::make_shared<State>());
  EXPECT_EQ(executable.plan().kernels.size(), 1);
  EXPECT_EQ(executable.plan().arena_bytes(), 0);
}

TEST(MemoryPlan, AChainReusesItsBuffers) {
  Program program;
  Builder b(program);
  Value x = b.input({DType::F32, {40, 40}});
  Value y = x;
  for (int i = 0; i < 20; ++i)
    y = b.contract(y, x, {{{0}, {1}}, {{1}, {2}}, {{0}, {2}}}, x->shape());
  program.main.results = {y};
  const Executable executable(borrowed(program), std::make_shared<State>(),
                              {.tile_samples = false});
  EXPECT_LE(executable.plan().arena_bytes(), 3 * x->type.bytes());
}

}  // namespace
}  // namespace tremula
