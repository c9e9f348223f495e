#pragma once

#include <optional>
#include <span>

#include "ir/error.h"
#include "ir/graph.h"

namespace tremula {

/// Labels the axes of a node's operands and result. Axes that share a label can be cut into equal
/// pieces, and the node applied piece by piece. A label that the result lacks is reduced over.
struct AxisMap {
  static constexpr int64_t kOpaque = -1;  // an axis that cannot be cut
  std::vector<Dims> operands;
  Dims result;
};

using Operands = std::span<const Tensor* const>;

enum class OpKind : uint8_t {
  Source,  // computes nothing from operands
  View,    // each element is an element of its first operand
  Compute,
  Loop,    // its values come from `Op::Result`
  Effect,  // changes state, calls out or can fail
};

struct OpDef {
  Op op;
  std::string_view name;
  OpKind kind;
  int arity;  // -1 for any
  /// Whether the operands, attributes and type fit together.
  bool (*valid)(const Node&);
  /// Null where all axes are opaque.
  AxisMap (*axis_map)(const Node&) = nullptr;
  /// The reference result. Null for the ops that need the interpreter's state.
  void (*evaluate)(const Node&, Operands, Tensor& result) = nullptr;
  /// No kernel is generated for it: compiled programs call one of src/routines, on dense tensors.
  bool is_routine = false;
};

const OpDef& definition(Op op);
std::optional<Op> op_named(std::string_view name);
std::string_view name_of(const Node& node);
AxisMap axis_map(const Node& node);
/// Throws InternalError unless the node, taken alone, is well formed.
void verify(const Node& node);

/// The extent of each label of a contraction; 0 for a number that it does not use.
Dims label_extents(const Node& contraction);
/// How many products a contraction adds up, counting taps that fall outside.
double terms_of(const Node& contraction);
/// True if some taps of the window fall outside an axis of this extent.
bool overhangs(const Subscript& window, const Dims& label_extents, int64_t extent);
/// The share of a window's terms that fall inside an axis of this extent.
double share_inside(const Subscript& window, const Dims& extents, int64_t extent);
/// The error that a failed `Op::Check` raises.
UserError check_failure(const std::string& message, const std::string& where, int64_t value);

// The tables behind `definition`, and what they share.
std::span<const OpDef> view_ops();
std::span<const OpDef> compute_ops();
std::span<const OpDef> triangular_ops();
std::span<const OpDef> control_ops();
std::span<const OpDef> size_ops();
bool distinct_axes(const Dims& axes, int rank);
/// Every operand has the result's labels, and the axes in `attrs.axes` are opaque.
AxisMap aligned_axes(const Node& node);

}  // namespace tremula
