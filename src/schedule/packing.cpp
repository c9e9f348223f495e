#include "schedule/packing.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "schedule/dot_tile.h"

namespace tremula {

PackLayout::PackLayout(const Schedule::Pack& pack, const Schedule& schedule, const Kernel& kernel)
    : load(&kernel.exprs[load_behind(kernel, pack.expr)]),
      dtype(kernel.exprs[pack.expr].dtype),
      sizes(kernel.rank(), 1),
      strides(kernel.rank()),
      panel_strides(kernel.rank()) {
  auto is_own = [&](int axis) { return load->index.coefficient(axis) != 0; };
  auto span = [&](int axis) { return pack.once ? kernel.axes[axis].extent : schedule.block[axis]; };
  std::ranges::copy_if(schedule.kept_order, std::back_inserter(kept), is_own);
  std::ranges::copy_if(schedule.reduced_order, std::back_inserter(reduced), is_own);
  for (int axis : kept) sizes[axis] = schedule.tile[axis];
  for (int axis : reduced) {
    sizes[axis] = span(axis);
    if (load->index.coefficient(axis) == 1 && axis != pack.minor_axis) transposed_axis = axis;
  }
  if (pack.once || load->index.coefficient(pack.minor_axis) == 1) transposed_axis = -1;

  const bool is_along_sum = std::ranges::count(reduced, pack.minor_axis);
  std::vector<int> order = is_along_sum ? kept : reduced;
  std::ranges::copy(is_along_sum ? reduced : kept, std::back_inserter(order));
  std::ranges::stable_partition(order, [&](int axis) { return axis != pack.minor_axis; });
  elements = 1;
  for (int axis : std::views::reverse(order)) {
    strides[axis] = elements;
    const bool has_vectors = axis == pack.minor_axis || axis == transposed_axis;
    elements *= has_vectors ? round_up(sizes[axis], pack.lanes) : sizes[axis];
  }
  // A copy fills all panels at once, so they must not start in the same set of the cache.
  if (!pack.once && elements * size_of(dtype) % (2 * kLineBytes) == 0)
    elements += kLineBytes / size_of(dtype);
  for (int axis : std::views::reverse(kept)) {
    panel_strides[axis] = elements;
    elements *= ceil_div(span(axis), schedule.tile[axis]);
  }
}

Index PackLayout::within_panel() const {
  Index index;
  for (const Index::Term& term : load->index.terms()) {
    if (term.atom.kind == Index::Atom::Kind::Axis)
      index = index + Index::axis(term.atom.id, term.atom.extent) * strides[term.atom.id];
  }
  return index;
}

int load_behind(const Kernel& kernel, int expr) {
  const Expr& factor = kernel.exprs[expr];
  if (factor.kind == Expr::Kind::Apply && factor.fn == Fn::Convert)
    return load_behind(kernel, factor.arguments[0]);
  return factor.kind == Expr::Kind::Load ? expr : -1;
}

bool can_pack(const Kernel& kernel, int load) {
  const Expr& expr = kernel.exprs[load];
  auto is_other_use = [&](const Expr& other) {
    return other.kind == Expr::Kind::Load && other.buffer == expr.buffer && &other != &expr;
  };
  auto is_plain = [&](const Index::Term& term) {
    return expr.is_fixed ? term.atom.kind == Index::Atom::Kind::Axis : term.atom.is_loop();
  };
  // A guard keeps an image's index in range. That has all of the guard's axes, and a filter has
  // not.
  const bool is_in_range = std::ranges::all_of(kernel.guards, [&](int guard) {
    return std::ranges::any_of(kernel.exprs[guard].index.terms(),
                               [&](const Index::Term& term) {
                                 return term.atom.kind == Index::Atom::Kind::Axis &&
                                        !expr.index.coefficient(term.atom.id);
                               }) &&
           expr.is_fixed;
  });
  return is_in_range && expr.arguments.empty() && !kernel.with_role(Kernel::AxisKind::Ordered) &&
         std::ranges::all_of(expr.index.terms(), is_plain) &&
         std::ranges::none_of(kernel.exprs, is_other_use);
}

bool is_valid(const Schedule::Pack& pack, const Schedule& schedule, const Kernel& kernel) {
  const auto sum = std::ranges::find(kernel.exprs, Expr::Kind::Reduce, &Expr::kind);
  auto is_packed = [&](int factor) {
    return factor == pack.expr || load_behind(kernel, factor) == pack.expr;
  };
  if (std::ranges::none_of(kernel.exprs[sum->arguments[0]].arguments, is_packed)) return false;
  const int load = load_behind(kernel, pack.expr);
  const Index& index = kernel.exprs[load].index;
  const bool has_lanes = index.coefficient(schedule.reducing.axis) != 0;
  const bool slides =
      !schedule.reduced_order.empty() && schedule.tile[schedule.reduced_order.back()] > 1;
  return !slides && can_pack(kernel, load) && index.coefficient(pack.minor_axis) != 0 &&
         (!has_lanes || pack.minor_axis == schedule.reducing.axis) && pack.lanes >= 1 &&
         pack.lanes <= 16 && std::has_single_bit(static_cast<unsigned>(pack.lanes)) &&
         (!pack.once || kernel.exprs[load].is_fixed) &&
         std::ranges::count(schedule.packs, load, [&](auto& p) {
           return load_behind(kernel, std::clamp<int>(p.expr, 0, kernel.exprs.size() - 1));
         }) == 1;
}

int64_t scratch_bytes(const Schedule& schedule, const Kernel& kernel) {
  int64_t sums = 1;
  const Dims waiting = schedule.cut_axes(kernel).empty() ? schedule.stored() : schedule.block;
  for (int axis : schedule.kept_order) sums *= waiting[axis];
  const DType dtype = std::ranges::find(kernel.exprs, Expr::Kind::Reduce, &Expr::kind)->dtype;
  int64_t bytes = (sums + sums / 4) * size_of(dtype) + 8 * kLineBytes;  // with spread rows
  for (const Schedule::Pack& pack : schedule.packs) {
    const PackLayout layout(pack, schedule, kernel);
    if (!pack.once) bytes += layout.elements * size_of(layout.dtype);
  }
  if (!schedule.has_dot()) return bytes;
  for (const DotLayout& layout : dot_layouts(kernel, schedule))
    bytes += layout.words * size_of(DType::I32);
  return bytes;
}

Kernel packing_kernel(const Schedule::Pack& pack, const Schedule& schedule, const Kernel& kernel) {
  const PackLayout layout(pack, schedule, kernel);
  Kernel copy;
  Index target;
  auto new_axis = [&](int64_t extent, int64_t stride) {
    copy.axes.push_back({extent});
    const Index axis = Index::axis(copy.rank() - 1, extent);
    target = target + axis * stride;
    return axis;
  };
  auto add = [&](Expr expr) {
    copy.exprs.push_back(std::move(expr));
    return static_cast<int>(copy.exprs.size()) - 1;
  };
  Expr load{.kind = Expr::Kind::Load,
            .dtype = layout.load->dtype,
            .index = layout.load->index.constant()};
  for (const auto& [atom, coefficient] : layout.load->index.terms()) {
    const int64_t size = layout.sizes[atom.id];
    const Index panel = new_axis(ceil_div(atom.extent, size), layout.panel_strides[atom.id]);
    const Index at = panel * size + new_axis(size, layout.strides[atom.id]);
    load.index = load.index + at * coefficient;
    if (atom.extent % size == 0) continue;
    const int inside =
        add({.kind = Expr::Kind::Inside, .dtype = DType::Bool, .index = at, .limit = atom.extent});
    load.arguments = {load.arguments.empty() ? inside
                                             : add({.kind = Expr::Kind::Apply,
                                                    .dtype = DType::Bool,
                                                    .arguments = {load.arguments[0], inside},
                                                    .fn = Fn::And})};
  }
  int value = add(load);
  if (layout.dtype != load.dtype)
    value = add({.kind = Expr::Kind::Apply,
                 .dtype = layout.dtype,
                 .arguments = {value},
                 .fn = Fn::Convert});
  copy.stores.push_back({1, target, value});
  normalize(copy, -1, 1);
  return copy;
}

}  // namespace tremula
