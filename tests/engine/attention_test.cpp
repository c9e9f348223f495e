// Random attention, forward and backward, on machines so small that it is cut into tiles.

#include <gtest/gtest.h>

#include <limits>

#include "fuzz/exact_sizes.h"
#include "fuzz/random_options.h"
#include "ir/rewriter.h"
#include "passes/passes.h"
#include "support.h"

namespace tremula {
namespace {

enum class Mask : uint8_t { None, Causal, Window, Given };

struct AttentionCase {
  int64_t heads, queries, keys, depth;
  Mask mask;
  bool drops, trains;
};

/// Bounds the queries and the keys of each input and each broadcast, as a front end does.
class AttentionBounder : public Rewriter {
 public:
  /// `lengths` has one for each of the two extents.
  AttentionBounder(const Program& source, std::map<int64_t, double> lengths)
      : Rewriter(source), lengths_(std::move(lengths)) {}

 private:
  Value rewrite(Value node) override {
    Value x = clone(node);
    if (node->op != Op::Input && node->op != Op::Broadcast && node->op != Op::Reshape) return x;
    for (int a = 1; a < x->rank(); ++a) {
      const auto length = lengths_.find(x->shape()[a]);
      if (length == lengths_.end()) continue;
      Value& scalar = scalars_[length->first];
      if (!scalar) scalar = b_.reduce(b_.literal(tensor_of(DType::I64, {length->second, 0})), {0});
      x = b_.bound(x, scalar, a);
    }
    return x;
  }

  Values rewrite_block(const Block& block) override {
    Values results = Rewriter::rewrite_block(block);
    for (Value& result : results) result = b_.unbound(result, 1);
    return results;
  }

  std::map<int64_t, double> lengths_;
  std::map<int64_t, Value> scalars_;
};

Program attention(const AttentionCase& c) {
  Program program;
  Builder b(program);
  const Type scores_type{DType::F32, {c.heads, c.queries, c.keys}};
  auto input = [&](int64_t rows) { return b.input({DType::F32, {c.heads, rows, c.depth}}); };
  auto times = [&](Value x, Value y) {
    return b.contract(x, y, {{{0}, {1}, {2}}, {{0}, {2}, {3}}, {{0}, {1}, {3}}},
                      {c.heads, x->shape()[1], y->shape()[2]});
  };
  auto flipped = [&](Value x) { return b.transpose(x, {0, 2, 1}); };
  auto rows = [&](Value x) { return b.broadcast(x, scores_type.shape, {0, 1}); };
  auto along = [&](int64_t axis) {
    return b.broadcast(b.iota(DType::I64, scores_type.shape[axis]), scores_type.shape, {axis});
  };
  Value q = input(c.queries);
  Value k = input(c.keys);
  Value v = input(c.keys);
  Value scores = b.apply(Fn::Mul, {times(q, flipped(k)), b.full(scores_type, 0.125)});
  Value visible = b.apply(Fn::Le, {along(2), along(1)});
  if (c.mask == Mask::Window) {
    Value distance = b.apply(Fn::Sub, {along(1), along(2)});
    visible = b.apply(
        Fn::And,
        {visible,
         b.apply(Fn::Lt,
                 {distance, b.full(distance->type, 9 + c.queries - std::min(c.queries, c.keys))})});
  }
  if (c.mask == Mask::Given) {
    Value given = b.broadcast(b.input({DType::Bool, {c.heads, c.keys}}), scores_type.shape, {0, 2});
    visible = b.apply(Fn::Or, {given, b.apply(Fn::Eq, {along(2), b.full(along(2)->type, 0)})});
  }
  if (c.mask != Mask::None)
    scores = b.apply(Fn::Select, {visible, scores,
                                  b.full(scores_type, -std::numeric_limits<double>::infinity())});
  Value grown =
      b.apply(Fn::Exp, {b.apply(Fn::Sub, {scores, rows(b.reduce(scores, {2}, Reducer::Max))})});
  Value total = b.reduce(grown, {2});
  Value weights =
      b.apply(Fn::Mul, {grown, rows(b.apply(Fn::Div, {b.full(total->type, 1), total}))});
  Value bits = b.random_bits(b.scalar(DType::I64, {.integer = 7}), scores_type.shape);
  Value noise = b.convert(b.apply(Fn::Lt, {bits, b.full(bits->type, 0)}), DType::F32);
  auto dropped = [&](Value x) { return c.drops ? b.apply(Fn::Mul, {x, noise}) : x; };
  Value kept = dropped(weights);
  Value result = times(kept, v);
  program.main.results = {result};
  if (!c.trains) return program;

  Value gradient = b.apply(Fn::Sub, {result, input(c.queries)});
  Value to_weights = dropped(times(gradient, flipped(v)));
  Value mean = b.reduce(b.apply(Fn::Mul, {to_weights, weights}), {2});
  Value to_scores = b.apply(Fn::Mul, {weights, b.apply(Fn::Sub, {to_weights, rows(mean)})});
  program.main.results = {result, times(to_scores, k), times(flipped(to_scores), q),
                          times(flipped(kept), gradient)};
  return program;
}

TEST(Attention, TilesEqualTheInterpreter) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    Choices choices(seed);
    CompileOptions options = random_options(choices);
    options.target.l1_bytes = choices.among({2 << 10, 8 << 10});
    options.target.l2_bytes = choices.among({2 << 10, 8 << 10});
    const int64_t queries = choices.among({24, 37, 64, 96});
    const AttentionCase c{choices.between(1, 4),
                          queries,
                          choices.among<int64_t>({queries, queries, 48, 67}),
                          choices.among({3, 8}),
                          static_cast<Mask>(choices.between(0, 3)),
                          choices.one_in(3),
                          !choices.one_in(3)};
    SCOPED_TRACE(seed);
    EXPECT_NO_THROW(check_against_interpreter(attention(c), options, 1e-3));
  }
}

TEST(Attention, TilesOfBoundedAxesEqualTheExactSizes) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    Choices choices(seed);
    CompileOptions options = random_options(choices);
    options.target.l1_bytes = options.target.l2_bytes = 2 << 10;
    const AttentionCase c{choices.between(1, 2),
                          choices.among({40, 64}),
                          choices.among({48, 64}),
                          3,
                          choices.among({Mask::None, Mask::Causal, Mask::Given}),
                          choices.one_in(3),
                          true};
    const Program program =
        AttentionBounder(attention(c), {{c.queries, choices.between(0, c.queries)},
                                        {c.keys, choices.between(1, c.keys)}})
            .run();
    SCOPED_TRACE(seed);
    EXPECT_NO_THROW(check_against_exact_sizes(program));
    EXPECT_NO_THROW(check_against_interpreter(program, options, 1e-3));
  }
}

TEST(Attention, TakesLinearMemoryOnBoundedAxes) {
  auto bytes = [](int64_t extent) {
    const Program whole = attention({2, extent, extent, 64, Mask::Causal, true, true});
    return make_plan(AttentionBounder(whole, {{extent, 1000}}).run(),
                     {.target = {.vectors = Target::Vectors::Avx2, .threads = 2}})
        .arena_bytes();
  };
  EXPECT_LT(bytes(16384), 2.2 * 2.2 * bytes(4096));
}

TEST(Attention, FewHeadsFillManyCores) {
  const Plan plan = make_plan(attention({4, 4096, 4096, 64, Mask::Causal, false, true}),
                              {.target = {.vectors = Target::Vectors::Avx2, .threads = 64}});
  for (const Command& command : plan.commands) {
    if (command.kind == Command::Kind::Loop) {
      EXPECT_EQ(command.sharing.threads, 64);
    }
  }
  EXPECT_EQ(std::ranges::count(plan.commands, Command::Kind::Loop, &Command::kind), 2);
}

TEST(Attention, TakesLinearMemoryAndSkipsHiddenKeys) {
  const CompileOptions options{.target = {.vectors = Target::Vectors::Avx2, .threads = 2}};
  auto plan = [&](int64_t length, Mask mask) {
    return make_plan(attention({2, length, length, 64, mask, true, true}), options);
  };
  auto flops = [](const auto& self, std::span<const Command> commands) -> double {
    double total = 0;
    for (const Command& command : commands)
      total += command.flops + command.iterations * self(self, command.body);
    return total;
  };
  const Plan causal = plan(4096, Mask::Causal);
  // Over two doublings, since bands of several tiles add one more buffer for their sums.
  EXPECT_LT(plan(16384, Mask::Causal).arena_bytes(), 2.2 * 2.2 * causal.arena_bytes());
  EXPECT_LT(flops(flops, causal.commands), 0.6 * flops(flops, plan(4096, Mask::None).commands));
}

}  // namespace
}  // namespace tremula
