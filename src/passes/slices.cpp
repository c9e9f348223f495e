#include "passes/slices.h"

#include <algorithm>

namespace tremula {
namespace {

constexpr int kMostUpdatesPassed = 4096;
constexpr int64_t kSmallShare = 8;

enum class Overlap : uint8_t { None, Some, Whole };

/// How much of the slice lies in the part that an update or a pad puts in.
Overlap overlap_with(const Node& node, const Dims& offsets, const Dims& steps, const Dims& shape) {
  Overlap overlap = Overlap::Whole;
  for (int a = 0; a < node.rank(); ++a) {
    const int64_t end = offsets[a] + (shape[a] - 1) * steps[a];
    const auto [low, high] = std::minmax(offsets[a], end);
    const int64_t first = node.attrs.offsets[a];
    const int64_t last = first + (node.operands.back()->shape()[a] - 1) * node.attrs.steps[a];
    if (high < first || last < low) return Overlap::None;
    if (low < first || last < high || node.attrs.steps[a] != 1) overlap = Overlap::Some;
  }
  return overlap;
}

}  // namespace

Value slice_before_updates(Builder& b, Value x, const Dims& offsets, const Dims& steps,
                           const Dims& shape) {
  if (x->op != Op::Update) return nullptr;
  for (int passed = 0; x->op == Op::Update || x->op == Op::Pad; x = x->operands[0]) {
    const Overlap overlap = overlap_with(*x, offsets, steps, shape);
    if (overlap == Overlap::Some || ++passed > kMostUpdatesPassed) return nullptr;
    if (overlap == Overlap::Whole) {
      Dims within = offsets;
      std::ranges::transform(offsets, x->attrs.offsets, within.begin(), std::minus<>());
      return b.slice(x->operands.back(), within, steps, shape);
    }
    if (x->op == Op::Pad) return b.broadcast(b.scalar(x->dtype(), x->attrs.scalar), shape, {});
  }
  if (Value constant = splat_of(x)) return b.broadcast(constant, shape, {});
  // A later use of an old value would keep its updates from happening in place.
  if (x->op == Op::Read || x->op == Op::Carry) return nullptr;
  return b.slice(x, offsets, steps, shape);
}

Value slice_of_part(Builder& b, Value x, Dims offsets, const Dims& steps, const Dims& shape) {
  if (x->op != Op::Concat) return nullptr;
  const int axis = x->axis();
  const int64_t reach = (shape[axis] - 1) * steps[axis];
  for (Value part : x->operands) {
    const int64_t extent = part->shape()[axis];
    if (offsets[axis] >= extent) {
      offsets[axis] -= extent;
      continue;
    }
    const int64_t end = offsets[axis] + reach;
    return end >= 0 && end < extent ? b.slice(part, offsets, steps, shape) : nullptr;
  }
  return nullptr;
}

bool is_small_addend(Value addend, Value sum) {
  auto is_small = [](Value pad) {
    if (pad->op != Op::Pad || pad->attrs.scalar != Scalar{}) return false;
    Value part = pad->operands[0];
    for (int a = 0; a < pad->rank(); ++a) {
      const int64_t first = pad->attrs.offsets[a];
      if (first < 0 || first + (part->shape()[a] - 1) * pad->attrs.steps[a] >= pad->shape()[a])
        return false;
    }
    return part->type.elements() * kSmallShare <= pad->type.elements();
  };
  return is_small(addend) && (sum->op == Op::Update || is_small(sum));
}

}  // namespace tremula
