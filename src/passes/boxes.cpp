#include "passes/boxes.h"

#include <cmath>

#include "ir/ops.h"

namespace tremula {
namespace {

/// Where an operand's nonzero elements show in the node.
Bounds reach_of(const Node& node, size_t k, const NonzeroBoxes& boxes) {
  const Bounds own = boxes.of(node.operands[k]);
  if (std::ranges::any_of(own, [](Interval range) { return !range.size(); }))
    return Bounds(node.rank());
  Bounds box = whole_box(&node);
  if (own == whole_box(node.operands[k]) && node.op != Op::Pad && node.op != Op::Update) return box;
  const bool is_placed = node.op == Op::Pad || (node.op == Op::Update && k == 1);
  for (int a = 0; a < node.rank(); ++a) {
    if ((is_placed || node.op == Op::Slice) && node.attrs.steps[a] == 1) {
      box[a] =
          box[a].within(own[a].shifted(is_placed ? node.attrs.offsets[a] : -node.attrs.offsets[a]));
    } else if (node.op == Op::Update && k == 0) {
      box[a] = own[a];
    } else if (const int axis = matching_axis(node, k, a); axis >= 0) {
      box[a] = own[axis];
    }
  }
  return box;
}

Bounds nonzero_box(Value node, const NonzeroBoxes& boxes) {
  if (is_splat(node, 0)) return Bounds(node->rank());
  auto of_operands_from = [&](size_t first) {
    Bounds box(node->rank());
    for (size_t k = first; k < node->operands.size(); ++k)
      box = joined(box, reach_of(*node, k, boxes));
    return box;
  };
  if (node->op == Op::Reshape || node->op == Op::Transpose || node->op == Op::Slice ||
      node->op == Op::Concat || node->op == Op::Update || node->is(Fn::Add) || node->is(Fn::Sub) ||
      node->is(Fn::Neg) || node->is(Fn::Convert) ||
      (node->op == Op::Pad && node->attrs.scalar == Scalar{}))
    return of_operands_from(0);
  if (node->is(Fn::Select)) return of_operands_from(1);
  for (size_t k = 0; k < 2 && (node->is(Fn::Mul) || node->op == Op::Contract); ++k) {
    const Bounds box = reach_of(*node, k, boxes);
    if (box != whole_box(node) && is_finite_constant(node->operands[1 - k])) return box;
  }
  return whole_box(node);
}

}  // namespace

Bounds whole_box(Value value) {
  Bounds box;
  box.reserve(value->rank());
  for (int64_t extent : value->shape()) box.push_back({0, extent});
  return box;
}

Bounds joined(Bounds box, const Bounds& other) {
  std::ranges::transform(box, other, box.begin(), &Interval::joined);
  return box;
}

int matching_axis(const Node& node, size_t k, int axis) {
  if (node.op == Op::Elementwise) return axis;
  const AxisMap map = axis_map(node);
  const int64_t label = map.result[axis];
  const int found = label == AxisMap::kOpaque ? -1 : position_of(map.operands[k], label);
  return found >= 0 && node.operands[k]->shape()[found] == node.shape()[axis] ? found : -1;
}

bool is_finite_constant(Value value) {
  value = view_source(value);
  if (value->op != Op::Constant) return false;
  if (!value->attrs.literal) return std::isfinite(value->attrs.scalar.real);
  for (int64_t i = 0, count = value->type.elements(); i < count; ++i) {
    if (!std::isfinite(value->attrs.literal->get(i).real)) return false;
  }
  return true;
}

NonzeroBoxes::NonzeroBoxes(const Program& program) {
  auto is_partial = [&](Value operand) { return partial_.contains(operand); };
  walk(program.main, [&](Value node) {
    const bool makes_zeros = node->op == Op::Pad || is_splat(node, 0);
    if (!makes_zeros && std::ranges::none_of(node->operands, is_partial)) return;
    if (Bounds box = nonzero_box(node, *this); box != whole_box(node))
      partial_[node] = std::move(box);
  });
}

Bounds NonzeroBoxes::of(Value value) const {
  const auto found = partial_.find(value);
  return found == partial_.end() ? whole_box(value) : found->second;
}

}  // namespace tremula
