#include <algorithm>
#include <cmath>
#include <set>

#include "ir/merging_rewriter.h"
#include "ir/ops.h"
#include "passes/passes.h"
#include "passes/slices.h"

namespace tremula {
namespace {

using Values = std::vector<Value>;

/// Whether it is a power of two whose reciprocal is a normal number in any arithmetic type.
bool has_exact_reciprocal(double number) {
  int exponent = 0;
  return std::abs(std::frexp(number, &exponent)) == 0.5 && std::abs(exponent) < 126;
}

bool exact_in(DType from, DType to) {
  if (from == DType::Bool) return true;
  return is_float(from) && is_float(to) && size_of(to) > size_of(from);
}

class Simplifier : public MergingRewriter {
 public:
  using MergingRewriter::MergingRewriter;

 private:
  Value rewrite(Value node) override {
    if (node->op == Op::Check) return check(*node);
    if (!is_pure(node)) return clone(node);
    const Values operands = mapped(node->operands);
    Value x = operands[0];
    const Attrs& attrs = node->attrs;
    if (Value constant = splat_of(x); constant && is_view(node)) {
      return b_.broadcast(constant, node->shape(), {});
    }
    switch (node->op) {
      case Op::Reshape: return reshape(x, node->shape());
      case Op::Transpose: return transpose(x, attrs.axes);
      case Op::Broadcast: return b_.broadcast(x, node->shape(), attrs.axes);
      case Op::Slice: return slice(x, attrs.offsets, attrs.steps, node->shape());
      case Op::Pad: return b_.pad(x, attrs.offsets, attrs.steps, node->shape(), attrs.scalar);
      case Op::Elementwise: return elementwise(attrs.fn, operands, node->type);
      default: return clone(node);
    }
  }

  Value check(const Node& node) {
    Value x = mapped(node.operands[0]);
    while (x->op == Op::Broadcast || x->op == Op::Reshape) x = x->operands[0];
    const int64_t value = x->attrs.scalar.integer;
    const bool passes = x == splat_of(x) && value >= 0 && value < node.attrs.limit;
    return passes ? nullptr : b_.like(node, {x}, {});
  }

  Value reshape(Value x, const Dims& shape) {
    Value result = b_.reshape(x, shape);
    if (result->op != Op::Reshape || result->operands[0]->op != Op::Broadcast) return result;
    // A broadcast takes any shape directly in which no axis mixes repeats with real elements.
    Value repeated = result->operands[0];
    const Dims& from = repeated->shape();
    const Dims from_strides = row_major_strides(from);
    const Dims to_strides = row_major_strides(shape);
    Dims axes;
    Dims real_shape;
    for (int r = 0; r < std::ssize(shape); ++r) {
      std::set<bool> kinds;
      for (int a = 0; a < repeated->rank(); ++a) {
        const bool overlap = std::max(from_strides[a], to_strides[r]) <
                             std::min(from_strides[a] * from[a], to_strides[r] * shape[r]);
        if (overlap) kinds.insert(contains(repeated->attrs.axes, a));
      }
      if (kinds.size() > 1) return result;
      if (!kinds.contains(true)) continue;
      axes.push_back(r);
      real_shape.push_back(shape[r]);
    }
    return b_.broadcast(b_.reshape(repeated->operands[0], real_shape), shape, axes);
  }

  Value transpose(Value x, const Dims& order) {
    Value result = b_.transpose(x, order);
    if (x->op != Op::Broadcast) return result;
    Dims inner_order;
    Dims axes;
    for (int r = 0; r < x->rank(); ++r) {
      const int inner = position_of(x->attrs.axes, order[r]);
      if (inner < 0) continue;
      inner_order.push_back(inner);
      axes.push_back(r);
    }
    return b_.broadcast(b_.transpose(x->operands[0], inner_order), result->shape(), axes);
  }

  Value slice(Value x, Dims offsets, Dims steps, const Dims& shape) {
    if (x->op == Op::Slice) {
      for (int a = 0; a < x->rank(); ++a) {
        offsets[a] = x->attrs.offsets[a] + offsets[a] * x->attrs.steps[a];
        steps[a] *= x->attrs.steps[a];
      }
      x = x->operands[0];
    }
    if (Value earlier = slice_before_updates(b_, x, offsets, steps, shape)) return earlier;
    if (Value part = slice_of_part(b_, x, offsets, steps, shape)) return part;
    return b_.slice(x, offsets, steps, shape);
  }

  Value elementwise(Fn fn, const Values& operands, const Type& type) {
    if (Value same = without_effect(fn, operands, type.dtype)) return same;
    if (std::ranges::all_of(operands, splat_of)) {
      std::vector<Scalar> scalars;
      for (Value operand : operands) scalars.push_back(splat_of(operand)->attrs.scalar);
      const Scalar evaluated = evaluate(fn, scalars, operands.back()->dtype(), type.dtype);
      return b_.broadcast(b_.scalar(type.dtype, evaluated), type.shape, {});
    }
    if (Value divisor = fn == Fn::Div ? splat_of(operands[1]) : nullptr;
        divisor && has_exact_reciprocal(divisor->attrs.scalar.real)) {
      Value factor = b_.full(type, 1 / divisor->attrs.scalar.real);
      return elementwise(Fn::Mul, {operands[0], factor}, type);
    }
    if (Value smaller = before_broadcast(fn, operands, type)) return smaller;
    if (fn == Fn::Add && is_small_addend(operands[1], operands[0]))
      return added_in_place(operands[0], operands[1]);
    if (fn == Fn::Add && is_small_addend(operands[0], operands[1]))
      return added_in_place(operands[1], operands[0]);
    return b_.apply(fn, operands, type.dtype);
  }

  /// Autograd adds up the gradients of many slices, each padded to the whole tensor.
  Value added_in_place(Value sum, Value pad) {
    Value part = pad->operands[0];
    Value old = slice(sum, pad->attrs.offsets, pad->attrs.steps, part->shape());
    return b_.update(sum, elementwise(Fn::Add, {old, part}, part->type), pad->attrs.offsets,
                     pad->attrs.steps);
  }

  Value without_effect(Fn fn, const Values& operands, DType dtype) {
    Value x = operands.front();
    Value y = operands.back();
    switch (fn) {
      case Fn::Copy: return x;
      case Fn::Convert:
        if (x->is(Fn::Convert) && exact_in(x->operands[0]->dtype(), x->dtype())) x = x->operands[0];
        return x == y && x->dtype() != dtype ? nullptr : b_.convert(x, dtype);
      case Fn::Add:
        if (is_splat(x, 0)) return y;
        [[fallthrough]];
      case Fn::Sub: return is_splat(y, 0) ? x : nullptr;
      case Fn::Mul:
        if (is_splat(x, 1)) return y;
        [[fallthrough]];
      case Fn::Div: return is_splat(y, 1) ? x : nullptr;
      case Fn::Select:
        if (splat_of(x)) return is_splat(x, 1) ? operands[1] : y;
        return operands[1] == y ? y : nullptr;
      default: return nullptr;
    }
  }

  /// Computes on just the axes along which some operand varies.
  Value before_broadcast(Fn fn, const Values& operands, const Type& type) {
    std::set<int64_t> varying;
    for (Value operand : operands) {
      if (operand->op != Op::Broadcast) return nullptr;
      varying.insert(operand->attrs.axes.begin(), operand->attrs.axes.end());
    }
    if (std::ssize(varying) == type.rank()) return nullptr;
    const Dims axes(varying.begin(), varying.end());
    Dims shape;
    for (int64_t axis : axes) shape.push_back(type.shape[axis]);
    Values small;
    for (Value operand : operands) {
      Dims placed;
      for (int64_t axis : operand->attrs.axes) placed.push_back(position_of(axes, axis));
      small.push_back(b_.broadcast(operand->operands[0], shape, placed));
    }
    return b_.broadcast(b_.apply(fn, small, type.dtype), type.shape, axes);
  }
};

}  // namespace

Program simplify(const Program& program) { return Simplifier(program).run(); }

}  // namespace tremula
