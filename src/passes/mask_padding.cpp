// Padding may hold anything, and most ops carry it along. Where an op mixes the positions of an
// axis, its padding is first filled with what that op ignores.

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "ir/merging_rewriter.h"
#include "ir/ops.h"
#include "passes/padded.h"
#include "passes/passes.h"
#include "passes/size_checks.h"

namespace tremula {
namespace {

using Values = std::vector<Value>;
using PaddedOperands = std::vector<Padded>;

// A factor that is used this often gets a mask that no sum needs, so that kernels skip its padding.
constexpr double kUsesWorthAMask = 32;

/// The bytes that moving it to other positions would touch.
int64_t distinct_bytes(const Padded& x) {
  int64_t bytes = size_of(x.value->dtype());
  for (const PaddedAxis& axis : x.axes) bytes *= axis.is_uniform ? 1 : axis.positions.extent;
  return bytes;
}

/// Calls `visit` with each operand that has the label, and with its axis.
void for_each_axis(PaddedOperands& operands, const AxisMap& map, int64_t label, const auto& visit) {
  for (size_t k = 0; k < operands.size(); ++k) {
    if (const int axis = position_of(map.operands[k], label); axis >= 0) visit(operands[k], axis);
  }
}

/// Of the positions that the operands have along a label, those for which the least must move.
std::optional<Positions> cheapest_positions(PaddedOperands& operands, const AxisMap& map,
                                            int64_t label) {
  const Positions* best = nullptr;
  int64_t least = 0;
  for_each_axis(operands, map, label, [&](const Padded& candidate, int axis) {
    if (!candidate.axes[axis].is_bounded()) return;
    const Positions& positions = candidate.axes[axis].positions;
    int64_t bytes = 0;
    for_each_axis(operands, map, label, [&](const Padded& x, int a) {
      if (!x.axes[a].is_uniform && !x.axes[a].positions.agrees_with(positions))
        bytes += distinct_bytes(x);
    });
    if (best && bytes >= least) return;
    best = &positions;
    least = bytes;
  });
  return best ? std::optional(*best) : std::nullopt;
}

/// Gives what is known of an axis that an op treats in its own way, and hides it from the rest.
PaddedAxis take_axis(Padded& x, int axis) {
  return std::exchange(x.axes[axis], {Positions::all(x.value->shape()[axis])});
}

class PaddingMasker : public MergingRewriter {
 public:
  /// The nodes in `masked_at_once` get zeros in their padding as they are made.
  PaddingMasker(const Program& source, std::unordered_set<Value> masked_at_once)
      : MergingRewriter(source), masked_at_once_(std::move(masked_at_once)) {}

  /// The nodes of which a product wants a masked copy.
  std::unordered_set<Value> masked_factors;

 private:
  Values rewrite_block(const Block& block) override {
    if (&block == &source_.main) {
      for (Value node : size_checks(block)) {
        visit(node);
        early_.insert(node);
      }
    }
    Values results = MergingRewriter::rewrite_block(block);
    for (Value result : block.results) require_static(result, "a block's results", *result);
    return results;
  }

  Value rewrite(Value node) override {
    if (early_.contains(node)) return mapped(node);
    if (node->op == Op::Check) return check(*node);
    if (!is_pure(node)) {
      if (node->op != Op::Result) {
        for (Value operand : node->operands) require_static(operand, name_of(*node), *node);
      }
      return clone(node);
    }
    Padded result = compute(*node);
    if (!result.producer) result.producer = node;
    if (masked_at_once_.contains(node)) {
      const Dims axes = result.bounded_axes();
      // A broadcast that is masked could no longer take other positions for free.
      if (std::ranges::none_of(axes, [&](int64_t a) { return result.axes[a].is_uniform; }))
        result = p_.as_factor(std::move(result), axes);
    }
    return (padded_[node] = std::move(result)).value;
  }

  Padded padded(Value old) const {
    const auto found = padded_.find(old);
    return found == padded_.end() ? Padded::whole(mapped(old)) : found->second;
  }

  void require_static(Value old, std::string_view user, const Node& node) const {
    if (!padded(old).bounded_axes().empty())
      throw InternalError(cat("a bounded axis reaches ", user, located(node)));
  }

  Padded compute(const Node& node) {
    switch (node.op) {
      case Op::Bound: return bound(node);
      case Op::Unbound: return unbound(node);
      case Op::Regroup: return regroup(node);
      case Op::Reshape: return reshape(node);
      default: break;
    }
    const AxisMap map = axis_map(node);
    PaddedOperands operands;
    operands.reserve(node.operands.size());
    for (Value operand : node.operands) operands.push_back(padded(operand));
    if (operands.size() > 1) align(operands, map);
    switch (node.op) {
      case Op::Concat: return concat(node, operands, map);
      case Op::Gather: return gather(node, operands, map);
      case Op::Scatter: return scatter(node, operands, map);
      case Op::Reduce: return reduce(node, operands, map);
      case Op::Contract: return contract(node, operands, map);
      case Op::Scan: return scan(node, operands, map);
      case Op::ArgSort: return argsort(node, operands, map);
      default: return carry_along(node, operands, map);
    }
  }

  /// Gives the axes that share a label the same valid positions.
  void align(PaddedOperands& operands, const AxisMap& map) {
    Dims done = {AxisMap::kOpaque};
    for (const Dims& labels : map.operands) {
      for (int64_t label : labels) {
        if (contains(done, label)) continue;
        done.push_back(label);
        const std::optional<Positions> best = cheapest_positions(operands, map, label);
        if (!best) continue;
        for_each_axis(operands, map, label,
                      [&](Padded& x, int axis) { x = p_.moved(std::move(x), axis, *best); });
      }
    }
  }

  /// The node on the padded operands. Each axis of its result is like those that have its label.
  Padded carry_along(const Node& node, PaddedOperands& operands, const AxisMap& map) {
    for_each_opaque_axis(operands, map, [&](const PaddedAxis& axis) {
      if (axis.is_bounded())
        throw InternalError(cat("a bounded axis reaches ", name_of(node), located(node)));
    });
    Values values;
    values.reserve(operands.size());
    for (const Padded& x : operands) values.push_back(x.value);
    Padded result = Padded::whole(b_.like(node, std::move(values), node.shape()));
    for (int r = 0; r < node.rank(); ++r) {
      if (map.result[r] == AxisMap::kOpaque) continue;
      PaddedAxis& axis = result.axes[r];
      axis.is_uniform = true;
      for_each_axis(operands, map, map.result[r], [&](const Padded& x, int a) {
        axis.positions = x.axes[a].positions;
        axis.is_uniform &= x.axes[a].is_uniform;
        axis.has_zero_padding = is_view(&node) && x.axes[a].has_zero_padding;
      });
    }
    if (is_view(&node)) result.producer = operands[0].producer;
    return result;
  }

  static void for_each_opaque_axis(const PaddedOperands& operands, const AxisMap& map,
                                   const std::function<void(const PaddedAxis&)>& visit) {
    for (size_t k = 0; k < operands.size(); ++k) {
      for (size_t a = 0; a < map.operands[k].size(); ++a) {
        if (map.operands[k][a] == AxisMap::kOpaque) visit(operands[k].axes[a]);
      }
    }
  }

  Padded bound(const Node& node) {
    Padded x = padded(node.operands[0]);
    PaddedAxis& axis = x.axes[node.axis()];
    if (axis.is_bounded()) return x;
    axis.positions.length = p_.lengths.of(mapped(node.operands[1]));
    axis.has_zero_padding = false;
    x.producer = nullptr;
    return x;
  }

  Padded unbound(const Node& node) {
    const int axis = node.axis();
    Padded x = padded(node.operands[0]);
    if (!x.axes[axis].is_bounded()) return x;
    // From here on the zeros are real, and no product may leave them out.
    x.axes[axis].has_zero_padding = false;
    x = p_.filled(p_.compacted(x, axis), {axis}, node.attrs.scalar);
    take_axis(x, axis);
    return x;
  }

  Padded regroup(const Node& node) {
    std::vector<Length> lengths;
    for (size_t k = 1; k < node.operands.size(); ++k)
      lengths.push_back(p_.lengths.of(mapped(node.operands[k])));
    return p_.regrouped(padded(node.operands[0]), lengths, node.shape());
  }

  Padded reshape(const Node& node) {
    const Padded x = padded(node.operands[0]);
    std::vector<Length> lengths(node.shape().begin(), node.shape().end());
    for (int64_t a : x.bounded_axes()) {
      const int64_t r = axis_map(node).operands[0][a];
      if (r == AxisMap::kOpaque || node.shape()[r] != x.value->shape()[a])
        throw InternalError(cat("a reshape splits or merges a bounded axis", located(node)));
      lengths[r] = x.axes[a].positions.length;
    }
    return p_.regrouped(x, lengths, node.shape());
  }

  Padded concat(const Node& node, PaddedOperands& operands, const AxisMap& map) {
    std::vector<Positions> parts;
    for (Padded& x : operands) parts.push_back(take_axis(x, node.axis()).positions);
    Padded result = carry_along(node, operands, map);
    result.axes[node.axis()].positions = Positions::concatenated(parts);
    return result;
  }

  /// Turns logical positions into valid physical ones.
  void redirect(Padded& indices, const Positions& positions) {
    if (positions.is_static()) return;
    Value at = indices.value;
    if (at->dtype() != position_type(positions.extent)) at = b_.convert(at, DType::I64);
    at = p_.apply(Fn::Min, at, positions.length + -1);
    // The op itself clamps physical positions at zero, which is enough for a prefix.
    if (!positions.is_prefix()) {
      at = b_.convert(p_.apply(Fn::Max, at, 0), position_type(positions.extent));
      at = p_.physical_of(positions, at);
    }
    indices.value = at;
    for (PaddedAxis& axis : indices.axes) axis.has_zero_padding = false;
  }

  Padded gather(const Node& node, PaddedOperands& operands, const AxisMap& map) {
    redirect(operands[1], take_axis(operands[0], node.axis()).positions);
    return carry_along(node, operands, map);
  }

  Padded scatter(const Node& node, PaddedOperands& operands, const AxisMap& map) {
    const int axis = node.axis();
    const Reducer reducer = node.attrs.reducer;
    const bool has_zero_padding = operands[0].is_zero_in_padding(axis);
    const Positions targets = take_axis(operands[0], axis).positions;
    redirect(operands[1], targets);
    if (reducer != Reducer::Replace)
      operands[2] = p_.filled(operands[2], {axis}, identity(reducer, node.dtype()));
    Padded result = carry_along(node, operands, map);
    if (reducer == Reducer::Replace && operands[1].axes[axis].is_bounded())
      result.value = replace_only_valid(operands, axis);
    result.axes[axis] = {targets, false, has_zero_padding && !targets.is_static()};
    return result;
  }

  /// No update leaves an element as it is, so those of the padding go to one further position.
  Value replace_only_valid(const PaddedOperands& operands, int axis) {
    Value x = operands[0].value;
    const int64_t extent = x->shape()[axis];
    Padded indices = operands[1];
    indices.value = p_.apply(Fn::Min, b_.convert(indices.value, DType::I64), extent - 1);
    Dims longer = x->shape();
    ++longer[axis];
    Value all = b_.scatter(b_.pad(x, Dims(x->rank(), 0), Dims(x->rank(), 1), longer),
                           p_.filled(indices, {axis}, {.integer = extent}).value, operands[2].value,
                           axis, Reducer::Replace);
    return b_.slice_axis(all, axis, 0, extent);
  }

  Padded reduce(const Node& node, PaddedOperands& operands, const AxisMap& map) {
    Padded& x = operands[0];
    x = p_.filled(x, node.attrs.axes, identity(node.attrs.reducer, x.value->dtype()));
    Padded result = carry_along(node, operands, map);
    if (node.attrs.reducer != Reducer::ArgMax) return result;
    // The first of equal elements wins, so padding can win only at position 0.
    std::vector<Positions> searched;
    for (int64_t axis : node.attrs.axes) searched.push_back(x.axes[axis].positions);
    result.value = p_.logical_of(Positions::merged(searched), result.value);
    return result;
  }

  /// Both factors need zeros, since zero times NaN is not zero.
  Padded contract(const Node& node, PaddedOperands& operands, AxisMap map) {
    Node spread{node.op, node.type, {}, node.attrs, node.origin};
    auto is_summed = [&](int k, int64_t a) { return !contains(map.result, map.operands[k][a]); };
    for (int k = 0; k < 2; ++k) {
      for (int64_t a : operands[k].bounded_axes()) {
        const int64_t label = map.operands[k][a];
        if (!is_summed(k, a) || contains(map.operands[1 - k], label)) continue;
        append_axis(operands[1 - k], operands[k].axes[a].positions);
        map.operands[1 - k].push_back(label);
        spread.attrs.subscripts[1 - k].push_back({label});
      }
    }
    // In a convolution, padding that is not finite would send the sums to their slow repair.
    const bool has_windows = std::ranges::any_of(node.attrs.subscripts, [](const Subscripts& s) {
      return std::ranges::any_of(s, &Subscript::is_window);
    });
    for (int k = 0; k < 2; ++k) {
      Padded& factor = operands[k];
      Dims axes = factor.bounded_axes();
      const bool is_worth_skipping =
          !axes.empty() && terms_of(node) >= kUsesWorthAMask * factor.value->type.elements();
      std::erase_if(axes, [&](int64_t a) { return !has_windows && !is_summed(k, a); });
      Padded masked = p_.as_factor(factor, axes);
      if (factor.producer && (is_worth_skipping || masked.value != factor.value))
        masked_factors.insert(factor.producer);
      factor = std::move(masked);
    }
    return carry_along(spread, operands, map);
  }

  void append_axis(Padded& x, const Positions& positions) {
    Dims shape = x.value->shape();
    shape.push_back(positions.extent);
    x.value = b_.broadcast(x.value, shape, sequence(x.value->rank()));
    x.axes.push_back({positions, true});
    x.producer = nullptr;
  }

  Padded scan(const Node& node, PaddedOperands& operands, const AxisMap& map) {
    const int axis = node.axis();
    Padded& x = operands[0];
    if (!x.axes[axis].positions.is_prefix())
      x = p_.filled(x, {axis}, identity(node.attrs.reducer, node.dtype()));
    const Positions positions = take_axis(x, axis).positions;
    Padded result = carry_along(node, operands, map);
    result.axes[axis].positions = positions;
    return result;
  }

  /// The sort is stable, so padding that comes last and equals the last key stays last.
  Padded argsort(const Node& node, PaddedOperands& operands, const AxisMap& map) {
    const int axis = node.axis();
    Padded& x = operands[0];
    const DType dtype = x.value->dtype();
    Scalar last = identity(node.attrs.descending ? Reducer::Max : Reducer::Min, dtype);
    if (is_float(dtype) && !node.attrs.descending) last.real = std::nan("");
    x = p_.filled(p_.compacted(x, axis), {axis}, last);
    const Positions positions = take_axis(x, axis).positions;
    Padded result = carry_along(node, operands, map);
    if (node.shape()[axis] == positions.extent) result.axes[axis].positions = positions;
    return result;
  }

  Value check(const Node& node) {
    Padded x = padded(node.operands[0]);
    const Dims axes = x.bounded_axes();
    if (axes.empty() || node.attrs.limit > 0)
      return b_.like(node, {p_.filled(x, axes, {}).value}, {});
    // No value is in an empty range, so there the check is that no position is valid.
    Value culprits = b_.convert(x.value, DType::I64);
    x.value =
        b_.apply(Fn::Select, {p_.apply(Fn::Eq, culprits, 0), b_.full(culprits->type, 1), culprits});
    for (PaddedAxis& axis : x.axes) axis.has_zero_padding = false;
    return b_.add(Op::Check, {}, {p_.filled(x, axes, {}).value},
                  {.limit = 1, .message = node.attrs.message});
  }

  std::unordered_set<Value> masked_at_once_;
  ValueSet early_;
  PaddingBuilder p_{b_};
  std::unordered_map<Value, Padded> padded_;
};

}  // namespace

std::optional<Program> mask_padding(const Program& program) {
  bool varies = false;
  walk(program.main, [&](Value node) {
    varies |= node->op == Op::Bound || node->op == Op::Unbound || node->op == Op::Regroup;
  });
  if (!varies) return std::nullopt;
  // A product reads its factors from memory. A second run masks them where they are made, so that
  // the mask joins that kernel, and all users share the one masked tensor.
  PaddingMasker first(program, {});
  Program masked = first.run();
  if (first.masked_factors.empty()) return masked;
  return PaddingMasker(program, std::move(first.masked_factors)).run();
}

}  // namespace tremula
