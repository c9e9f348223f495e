// What mask_padding makes of bounded axes. The fuzzer checks that no padding shows.

#include <gtest/gtest.h>

#include <cmath>

#include "fuzz/random_bounds.h"
#include "fuzz/random_options.h"
#include "ir/text.h"
#include "passes/passes.h"
#include "support.h"

namespace tremula {
namespace {

const double kNaN = std::nan("");

class Padding : public testing::Test {
 protected:
  Value length() { return b_.input({DType::I64, {}}); }
  Value number(int64_t n) { return b_.scalar(DType::I64, {.integer = n}); }
  Value bounded(const Type& type, Value length, int axis) {
    return b_.bound(b_.input(type), length, axis);
  }
  Value times(Value x, Value y) {
    return b_.contract(x, y, {{{0}, {1}}, {{1}, {2}}, {{0}, {2}}}, {x->shape()[0], y->shape()[1]});
  }

  Program masked(Values results) {
    program_.main.results = std::move(results);
    return mask_padding(program_).value();
  }

  /// The first output, on which compiled code and the interpreter must agree.
  std::vector<double> run(const std::vector<std::vector<double>>& elements) {
    Tensors inputs;
    for (const Type& type : program_.inputs)
      inputs.emplace_back(type, tensor_of(type.dtype, elements.at(inputs.size())).data());
    Executable compiled(borrowed(program_), std::make_shared<State>());
    Executable interpreted(borrowed(program_), std::make_shared<State>(), {.interpret = true});
    const Tensor result = call(compiled, inputs)[0];
    require_equal(result, call(interpreted, inputs)[0], 0, 0);
    return elements_of(result);
  }

  Program program_;
  Builder b_{program_};
};

int count_masks(const Program& program) {
  int count = 0;
  walk(program.main, [&](Value node) { count += node->is(Fn::Select) && is_float(node->dtype()); });
  return count;
}

TEST_F(Padding, IsFilledWhereAnAxisIsMixed) {
  EXPECT_EQ(to_text(mask_padding(parse(R"(input f32[4]
    input i64[]
    %0 = input f32[4] ()
    %1 = input i64[] () id=1
    %2 = bound f32[4] (%0, %1) axes=[0]
    %3 = exp f32[4] (%2)
    %4 = reduce f32[] (%3) axes=[0]
    yield (%4))"))
                        .value()),
            to_text(parse(R"(input f32[4]
    input i64[]
    %0 = input f32[4] ()
    %1 = input i64[] () id=1
    %2 = exp f32[4] (%0)
    %3 = iota i32[4] ()
    %4 = convert i32[] (%1)
    %5 = broadcast i32[4] (%4)
    %6 = lt bool[4] (%3, %5)
    %7 = constant f32[] ()
    %8 = broadcast f32[4] (%7)
    %9 = select f32[4] (%6, %2, %8)
    %10 = reduce f32[] (%9) axes=[0]
    yield (%10))")));
}

TEST_F(Padding, OneProgramServesAllLengths) {
  Value n = length();
  Value m = length();
  Value x = bounded({DType::F32, {3}}, n, 0);
  Value both = b_.concat({x, bounded({DType::F32, {2}}, m, 0)}, 0);
  program_.main.results = {b_.unbound(b_.scan(both, 0, Reducer::Sum), 0, {.real = -1})};
  EXPECT_EQ(run({{2}, {1}, {1, 2, kNaN}, {4, kNaN}}), (std::vector<double>{1, 3, 7, -1, -1}));
  EXPECT_EQ(run({{0}, {2}, {kNaN, 9, 9}, {4, 5}}), (std::vector<double>{4, 9, -1, -1, -1}));
  EXPECT_EQ(run({{0}, {0}, {kNaN, 9, 9}, {4, 5}}), std::vector<double>(5, -1));
}

TEST_F(Padding, SortsAfterNaN) {
  Value x = bounded({DType::F32, {5}}, length(), 0);
  program_.main.results = {b_.unbound(b_.argsort(x, 0, 5), 0, {.integer = -1})};
  EXPECT_EQ(run({{3}, {kNaN, 2, 1, -7, kNaN}}), (std::vector<double>{2, 1, 0, -1, -1}));
}

TEST_F(Padding, FailsNoCheck) {
  Value n = length();
  Value limited = bounded({DType::I64, {3}}, n, 0);
  b_.add(Op::Check, {}, {limited}, {.limit = 5, .message = "{}"});
  Value forbidden = bounded({DType::I64, {2}}, length(), 0);
  b_.add(Op::Check, {}, {forbidden}, {.limit = 0, .message = "{}"});
  program_.main.results = {n};
  EXPECT_EQ(run({{2}, {0, 4, 99}, {0}, {0, 0}}), std::vector<double>{2});
  EXPECT_THROW(run({{3}, {0, 4, 99}, {0}, {0, 0}}), UserError);
  EXPECT_THROW(run({{2}, {0, 4, 99}, {1}, {0, 0}}), UserError);
}

TEST_F(Padding, MergingAndSplittingMoveNothing) {
  Value batch = length();
  Value n = length();
  Value x = b_.bound(bounded({DType::F32, {4, 8, 6}}, batch, 0), n, 1);
  Value tokens = b_.apply(Fn::Mul, {n, batch});
  Value rows = b_.regroup(x, {tokens, number(6)}, {32, 6});
  Value bias = b_.bound(b_.broadcast(b_.input({DType::F32, {6}}), {32, 6}, {1}), tokens, 0);
  Value heads =
      b_.regroup(b_.apply(Fn::Add, {bias, rows}), {batch, n, number(2), number(3)}, {4, 8, 2, 3});
  Value merged = b_.regroup(b_.transpose(heads, {0, 2, 1, 3}),
                            {b_.apply(Fn::Add, {batch, batch}), n, number(3)}, {8, 8, 3});
  const Program result = masked({b_.reduce(merged, {0, 1})});
  EXPECT_EQ(count_nodes(result, Op::Gather), 0);
  EXPECT_EQ(count_masks(result), 1);
}

TEST_F(Padding, TheSmallerOperandMoves) {
  Value n = length();
  Value tokens = b_.apply(Fn::Add, {n, n});
  Value rows = b_.regroup(bounded({DType::F32, {2, 8, 6}}, n, 1), {tokens, number(6)}, {16, 6});
  Value scales = b_.broadcast(bounded({DType::F32, {16}}, tokens, 0), {16, 6}, {0});
  const Program result = masked({b_.reduce(b_.apply(Fn::Mul, {scales, rows}), {0})});
  ASSERT_EQ(count_nodes(result, Op::Gather), 1);
  walk(result.main, [](Value node) {
    if (node->op == Op::Gather) EXPECT_EQ(view_source(node->operands[0])->shape(), Dims{16});
  });
}

TEST_F(Padding, AValueIsMaskedOnceForAllItsUsers) {
  Value x = bounded({DType::F32, {40, 16}}, length(), 0);
  Value w = b_.input({DType::F32, {16, 16}});
  Value hidden = b_.apply(Fn::Tanh, {times(x, w)});
  Value y = times(hidden, w);
  Value gradient = times(b_.transpose(hidden, {1, 0}), y);
  const Program result = masked({gradient, b_.reduce(y, {0}), b_.reduce(hidden, {0})});
  EXPECT_EQ(count_masks(result), 2);
  // Only the masked tensors exist.
  EXPECT_LT(make_plan(program_, {.tile_samples = false}).arena_bytes(), 3 * x->type.bytes());
}

TEST_F(Padding, ProductsKnowWhichTermsToSkip) {
  Value n = length();
  Value x = b_.regroup(bounded({DType::F32, {4, 40, 64}}, n, 1),
                       {b_.apply(Fn::Mul, {n, number(4)}), number(64)}, {160, 64});
  Value y = times(x, b_.input({DType::F32, {64, 64}}));
  program_.main.results = {times(b_.transpose(x, {1, 0}), y)};
  const Plan plan = make_plan(program_, {.tile_samples = false});
  EXPECT_EQ(std::ranges::count_if(plan.kernels, [](auto& k) { return !k.kernel.masks.empty(); }),
            2);
}

TEST_F(Padding, SkippingChangesNoResult) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    Choices choices(seed);
    Program program;
    Builder b(program);
    const Dims shape = {choices.between(2, 4), choices.between(20, 70), choices.among({5, 36})};
    const Dims flat = {shape[0] * shape[1], shape[2]};
    Value x = b.reshape(b.input({DType::F32, shape}), flat);
    Value w = b.input({DType::F32, {flat[1], 32}});
    Value y = b.contract(x, w, {{{0}, {1}}, {{1}, {2}}, {{0}, {2}}}, {flat[0], 32});
    program.main.results = {y, b.contract(x, y, {{{0}, {1}}, {{0}, {2}}, {{1}, {2}}}, w->shape())};
    const Program padded = with_random_bounds(program, choices, true);
    EXPECT_NO_THROW(check_against_interpreter(padded, random_options(choices))) << seed;
  }
}

TEST_F(Padding, ZerosThatAreRealStillMeetInfinity) {
  Value x = b_.apply(Fn::Abs, {bounded({DType::F32, {2, 2}}, length(), 0)});
  Value square = times(b_.transpose(x, {1, 0}), x);
  Value sums = times(b_.input({DType::F32, {2, 2}}), b_.unbound(x, 0));
  program_.main.results = {b_.apply(Fn::Ne, {sums, sums}), square};
  EXPECT_EQ(run({{1}, {1, 1, 5, 5}, {1, HUGE_VAL, 1, 1}}), (std::vector<double>{1, 1, 0, 0}));
}

TEST_F(Padding, MeetsNoInfinityInTheOtherFactor) {
  Value x = bounded({DType::F32, {3}}, length(), 0);
  program_.main.results = {b_.contract(x, b_.input({DType::F32, {2}}), {{{0}}, {{1}}, {{1}}}, {2})};
  EXPECT_EQ(run({{2}, {1, 2, kNaN}, {HUGE_VAL, 2}}), (std::vector<double>{HUGE_VAL, 6}));
}

TEST_F(Padding, ChecksOfSizesComeFirst) {
  Value n = b_.reshape(b_.slice_axis(b_.input({DType::I64, {2}}), 0, 1, 1), {});
  Value total = b_.reduce(bounded({DType::I64, {4}}, n, 0), {0});
  b_.add(Op::Check, {}, {total}, {.limit = 9, .message = "data"});
  b_.add(Op::Check, {}, {b_.apply(Fn::Lt, {number(2), n})}, {.limit = 1, .message = "size"});
  std::vector<std::string> order;
  walk(masked({total}).main, [&](Value node) {
    if (node->op == Op::Check || node->op == Op::Reduce) order.push_back(node->attrs.message);
  });
  EXPECT_EQ(order, (std::vector<std::string>{"size", "", "data"}));
}

TEST_F(Padding, MustNotLeaveTheProgram) {
  Value x = bounded({DType::F32, {4}}, length(), 0);
  EXPECT_THROW(masked({x}), InternalError);
  EXPECT_THROW(masked({b_.reduce(b_.slice_axis(x, 0, 1, 2), {0})}), InternalError);
}

}  // namespace
}  // namespace tremula
