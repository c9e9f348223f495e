// An embedding's gradient is zero but for the rows that were looked up. Where an update leaves the
// other rows as they are, it is computed for those rows alone and scattered in place. Each row's
// terms are still added up first, and in the same order.

#include <algorithm>

#include "ir/rewriter.h"
#include "passes/passes.h"

namespace tremula {
namespace {

constexpr int64_t kLeastTableBytes = 128 << 10;
constexpr int64_t kLeastRowsForEachIndex = 4;
constexpr int kMostNodes = 64;

/// What a value is in the rows that no index names.
enum class Elsewhere : uint8_t { Unknown, Uniform, Zero, Old };

bool is_sum_of_rows(Value node) {
  if (node->op != Op::Scatter || node->attrs.reducer != Reducer::Sum) return false;
  Value indices = node->operands[1];
  const bool has_rows = indices->op == Op::Broadcast && indices->attrs.axes == Dims{0};
  return node->axis() == 0 && is_splat(node->operands[0], 0) && (has_rows || node->rank() == 1);
}

Value rows_of(Value scatter) {
  Value indices = scatter->operands[1];
  return indices->rank() == 1 ? indices : indices->operands[0];
}

/// Whether a minimum or maximum has a constant bound that lets zero through.
bool keeps_zero(const Node& node) {
  Value bound = splat_of(node.operands[1]);
  return bound && (node.is(Fn::Min) ? bound->attrs.scalar.real > 0 : bound->attrs.scalar.real < 0);
}

/// Looks through the elementwise formula of one write.
class Formula {
 public:
  explicit Formula(const Node& write)
      : variable_(write.attrs.id), dtype_(write.operands[0]->dtype()) {
    keeps_other_rows = classify(write.operands[0]) == Elsewhere::Old && !scatters.empty();
  }

  bool keeps_other_rows;
  std::vector<Value> scatters;
  Value table = nullptr;

 private:
  Elsewhere classify(Value node) {
    using enum Elsewhere;
    if (++nodes_ > kMostNodes) return Unknown;
    if (node->op == Op::Broadcast && node->operands[0]->rank() == 0) return Uniform;
    if (node->op == Op::Read && node->attrs.id == variable_) {
      table = node;
      return Old;
    }
    if (is_sum_of_rows(node)) {
      if (!std::ranges::count(scatters, node)) scatters.push_back(node);
      return Zero;
    }
    if (node->op != Op::Elementwise || node->operands.size() > 2) return Unknown;
    const Elsewhere x = classify(node->operands[0]);
    const Elsewhere y = node->operands.size() > 1 ? classify(node->operands[1]) : x;
    const bool is_exact = node->dtype() == dtype_ || node->dtype() == arithmetic_type(dtype_);
    switch (node->attrs.fn) {
      case Fn::Convert: return x == Zero || (x == Old && is_exact) ? x : Unknown;
      case Fn::Neg: return x == Zero ? Zero : Unknown;
      case Fn::Min:
      case Fn::Max: return x == Zero && keeps_zero(*node) ? Zero : Unknown;
      case Fn::Mul:
        return (x == Zero && y == Uniform) || (x == Uniform && y == Zero) ? Zero : Unknown;
      case Fn::Div: return x == Zero && y == Uniform ? Zero : Unknown;
      case Fn::Add:
        if (x == Zero) return y;
        return y == Zero ? x : Unknown;
      case Fn::Sub: return y == Zero ? x : Unknown;
      default: return Unknown;
    }
  }

  int64_t variable_;
  DType dtype_;
  int nodes_ = 0;
};

class RowUpdater : public Rewriter {
 public:
  using Rewriter::Rewriter;

 private:
  Value rewrite(Value node) override {
    if (node->op != Op::Write || node->operands[0]->type.bytes() < kLeastTableBytes)
      return clone(node);
    const Formula formula(*node);
    if (!formula.keeps_other_rows) return clone(node);
    Value table = mapped(formula.table);
    const int64_t rows = table->shape()[0];
    std::vector<Value> parts;
    for (Value scatter : formula.scatters)
      parts.push_back(b_.convert(mapped(rows_of(scatter)), DType::I64));
    Value indices = b_.concat(parts, 0);
    shape_ = table->shape();
    shape_[0] = indices->shape()[0];
    if (shape_[0] * kLeastRowsForEachIndex > rows) return clone(node);

    indices = b_.apply(Fn::Min, {b_.apply(Fn::Max, {indices, integer(0)}), integer(rows - 1)});
    Value groups = groups_of(indices);
    on_rows_ = {{formula.table, b_.gather(table, spread(indices), 0)}};
    int64_t start = 0;
    for (Value scatter : formula.scatters) {
      const int64_t count = rows_of(scatter)->shape()[0];
      Value sums = b_.scatter(b_.full({scatter->dtype(), shape_}, 0),
                              spread(b_.slice_axis(groups, 0, start, count)),
                              mapped(scatter->operands[2]), 0, Reducer::Sum);
      on_rows_[scatter] = b_.gather(sums, spread(groups), 0);
      start += count;
    }
    Value updated =
        b_.scatter(table, spread(indices), on_rows(node->operands[0]), 0, Reducer::Replace);
    return b_.like(*node, {updated}, {});
  }

  Value integer(int64_t n) { return b_.scalar(DType::I64, {.integer = n}); }

  Value spread(Value indices) {
    Dims shape = shape_;
    shape[0] = indices->shape()[0];
    return b_.broadcast(indices, shape, {0});
  }

  /// Numbers below their count, which are equal just where the indices are.
  Value groups_of(Value indices) {
    const int64_t count = indices->shape()[0];
    Value order = b_.argsort(indices, 0, count);
    Value sorted = b_.gather(indices, order, 0);
    Value previous =
        b_.gather(sorted, b_.apply(Fn::Sub, {b_.iota(DType::I64, count), integer(1)}), 0);
    Value starts = b_.convert(b_.apply(Fn::Ne, {sorted, previous}), DType::I64);
    return b_.scatter(order, order, b_.scan(starts, 0, Reducer::Sum), 0, Reducer::Replace);
  }

  Value on_rows(Value old) {
    if (on_rows_.contains(old)) return on_rows_.at(old);
    if (old->op == Op::Broadcast) return b_.broadcast(mapped(old->operands[0]), shape_, {});
    std::vector<Value> operands = old->operands;
    for (Value& operand : operands) operand = on_rows(operand);
    return b_.like(*old, operands, shape_);
  }

  Dims shape_;  // with a row for each index
  std::unordered_map<Value, Value> on_rows_;
};

}  // namespace

std::optional<Program> update_rows(const Program& program) {
  return rewrite_if_needed<RowUpdater>(program);
}

}  // namespace tremula
