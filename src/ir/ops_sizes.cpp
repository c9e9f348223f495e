// Ops for sizes that vary. A *bounded* axis has only `length` valid positions within its extent,
// and the others are padding. Every op then means what it would mean at the exact sizes. These
// three have no reference evaluation, since `mask_padding` removes them first.

#include <algorithm>
#include <array>

#include "ir/ops.h"

namespace tremula {
namespace {

bool is_length(Value value) { return value->type == Type{DType::I64, {}}; }

// unbound: the valid positions move to the front, the others hold `scalar`, and the axis is static
// again. Outputs, writes, host calls and loops take only static axes, and so does the axis that a
// slice, pad, update, window or lookup works on.

bool valid_unbound(const Node& node) {
  return node.operands[0]->type == node.type && node.attrs.axes.size() == 1 &&
         distinct_axes(node.attrs.axes, node.rank());
}

// bound(x, length): of a static axis, only the first `length` positions exist from here on. Of a
// bounded one, it only restates the length.

bool valid_bound(const Node& node) { return valid_unbound(node) && is_length(node.operands[1]); }

// regroup(x, lengths): a reshape at the exact sizes. A constant length that equals the extent marks
// a static axis. A plain reshape must leave each bounded axis whole.

bool valid_regroup(const Node& node) {
  return std::ssize(node.operands) == 1 + node.rank() &&
         node.operands[0]->dtype() == node.dtype() &&
         std::all_of(node.operands.begin() + 1, node.operands.end(), is_length);
}

constexpr std::array kSizeOps = {
    OpDef{Op::Bound, "bound", OpKind::Compute, 2, valid_bound},
    OpDef{Op::Unbound, "unbound", OpKind::Compute, 1, valid_unbound},
    OpDef{Op::Regroup, "regroup", OpKind::Compute, -1, valid_regroup},
};

}  // namespace

std::span<const OpDef> size_ops() { return kSizeOps; }

}  // namespace tremula
