#include "ir/ops.h"

#include <algorithm>

namespace tremula {
namespace {

const std::vector<OpDef>& all_ops() {
  static const std::vector<OpDef> table = [] {
    std::vector<OpDef> ops;
    for (auto family : {view_ops(), compute_ops(), triangular_ops(), control_ops(), size_ops()}) {
      ops.insert(ops.end(), family.begin(), family.end());
    }
    std::ranges::sort(ops, {}, &OpDef::op);
    return ops;
  }();
  return table;
}

}  // namespace

const OpDef& definition(Op op) { return all_ops()[static_cast<int>(op)]; }

std::optional<Op> op_named(std::string_view name) {
  auto found = std::ranges::find(all_ops(), name, &OpDef::name);
  return found == all_ops().end() ? std::nullopt : std::optional(found->op);
}

std::string_view name_of(const Node& node) {
  return node.op == Op::Elementwise ? definition(node.attrs.fn).name : definition(node.op).name;
}

AxisMap axis_map(const Node& node) {
  if (auto rule = definition(node.op).axis_map) return rule(node);
  AxisMap map{.result = Dims(node.rank(), AxisMap::kOpaque)};
  for (Value operand : node.operands) map.operands.emplace_back(operand->rank(), AxisMap::kOpaque);
  return map;
}

void verify(const Node& node) {
  const OpDef& def = definition(node.op);
  if ((def.arity < 0 || std::ssize(node.operands) == def.arity) &&
      std::ranges::all_of(node.shape(), [](int64_t extent) { return extent > 0; }) &&
      node.attrs.minor >= -1 && node.attrs.minor < node.rank() && def.valid(node)) {
    return;
  }
  std::string operands;
  for (Value operand : node.operands) operands += cat(operands.empty() ? "" : ", ", operand->type);
  throw InternalError(
      cat("malformed ", name_of(node), "(", operands, ") -> ", node.type, located(node)));
}

bool distinct_axes(const Dims& axes, int rank) {
  return std::ranges::all_of(axes, [&](int64_t axis) {
    return axis >= 0 && axis < rank && std::ranges::count(axes, axis) == 1;
  });
}

AxisMap aligned_axes(const Node& node) {
  Dims labels = sequence(node.rank());
  for (int64_t axis : node.attrs.axes) labels[axis] = AxisMap::kOpaque;
  return {std::vector(node.operands.size(), labels), labels};
}

}  // namespace tremula
