#include "kernel/kernel.h"

#include <algorithm>
#include <utility>

#include "ir/error.h"

namespace tremula {
namespace {

using AtomKind = Index::Atom::Kind;
using std::to_string;

constexpr int kMaxAxes = 64;  // the bits of an AxisSet

template <class Visit>
void for_each_index(Kernel& kernel, Visit visit) {
  for (Expr& expr : kernel.exprs) visit(expr.index);
  for (Store& store : kernel.stores) visit(store.index);
}

template <class Replace>
void substitute(Index& index, AtomKind kind, Replace replace) {
  index = index.substitute([&](const Index::Atom& atom) {
    return atom.kind == kind ? replace(atom) : Index::of(atom.kind, atom.id, atom.extent);
  });
}

/// Replaces the atoms of one kind throughout.
template <class Replace>
void substitute(Kernel& kernel, AtomKind kind, Replace replace) {
  for_each_index(kernel, [&](Index& index) { substitute(index, kind, replace); });
  for (TermMask& mask : kernel.masks) substitute(mask.index, kind, replace);
}

void drop_unused_exprs(Kernel& kernel) {
  std::vector<int> roots = kernel.guards;
  for (const Store& store : kernel.stores) {
    roots.push_back(store.value);
    for (const Index::Term& term : store.index.terms()) {
      if (term.atom.kind == AtomKind::Data) roots.push_back(term.atom.id);
    }
  }
  const std::vector<bool> needed = needed_by(kernel, roots, true);
  std::vector<int> number(needed.size());
  std::vector<Expr> kept;
  for (size_t e = 0; e < needed.size(); ++e) {
    if (!needed[e]) continue;
    number[e] = static_cast<int>(kept.size());
    for (int& argument : kept.emplace_back(std::move(kernel.exprs[e])).arguments)
      argument = number[argument];
  }
  kernel.exprs = std::move(kept);
  for (int& guard : kernel.guards) guard = number[guard];
  for (Store& store : kernel.stores) store.value = number[store.value];
  substitute(kernel, AtomKind::Data,
             [&](auto& atom) { return Index::of(atom.kind, number[atom.id], atom.extent); });
}

/// The axis keeps its inner `factor` values; a new axis counts the rest.
void split_axis(Kernel& kernel, int axis, int64_t factor) {
  const Kernel::Axis outer{kernel.axes[axis].extent / factor, kernel.axes[axis].kind};
  const Index replacement =
      Index::axis(kernel.rank(), outer.extent) * factor + Index::axis(axis, factor);
  kernel.axes.push_back(outer);
  kernel.axes[axis].extent = factor;
  substitute(kernel, AtomKind::Axis, [&](auto& atom) {
    return atom.id == axis ? replacement : Index::axis(atom.id, atom.extent);
  });
}

bool split_once(Kernel& kernel, int minor_axis, int lanes) {
  int axis = -1;
  int64_t factor = 0;
  for_each_index(kernel, [&](const Index& index) {
    index.for_each_level([&](const Index& dividend, int64_t divisor) {
      for (const auto& [atom, coefficient] : dividend.terms()) {
        if (axis >= 0 || atom.kind != AtomKind::Axis || divisor % coefficient != 0) continue;
        const int64_t inner = std::abs(divisor / coefficient);
        if (inner == 1 || inner >= atom.extent || atom.extent % inner != 0) continue;
        if (kernel.axes[atom.id].kind == Kernel::AxisKind::Ordered) continue;
        if (atom.id == minor_axis && inner < lanes / 2 && atom.extent >= lanes) continue;
        axis = atom.id;
        factor = inner;
      }
    });
  });
  if (axis < 0 || kernel.rank() == kMaxAxes) return false;
  split_axis(kernel, axis, factor);
  return true;
}

bool move_together(Kernel& kernel, int outer, int inner) {
  const Kernel::Axis& fine = kernel.axes[inner];
  bool together = outer != inner && fine.extent > 1 && kernel.axes[outer].extent > 1 &&
                  kernel.axes[outer].kind == fine.kind;
  for_each_index(kernel, [&](const Index& index) {
    if (!together) return;
    index.for_each_level([&](const Index& level, int64_t) {
      together = together && level.coefficient(outer) == level.coefficient(inner) * fine.extent;
    });
  });
  return together;
}

/// The two axes need not move together in a mask.
void merge_in_masks(Kernel& kernel, int outer, int inner) {
  const int64_t fine = kernel.axes[inner].extent;
  const Index merged = Index::axis(inner, fine * kernel.axes[outer].extent);
  for (TermMask& mask : kernel.masks) {
    substitute(mask.index, AtomKind::Axis, [&](auto& atom) {
      if (atom.id == outer) return merged / fine;
      return atom.id == inner ? merged % fine : Index::axis(atom.id, atom.extent);
    });
  }
}

void merge_axes(Kernel& kernel) {
  for (int inner = 0; inner < kernel.rank(); ++inner) {
    for (int outer = 0; outer < kernel.rank(); ++outer) {
      if (!move_together(kernel, outer, inner)) continue;
      merge_in_masks(kernel, outer, inner);
      kernel.axes[inner].extent *= std::exchange(kernel.axes[outer].extent, 1);
      substitute(kernel, AtomKind::Axis,
                 [&](auto& atom) { return Index::axis(atom.id, kernel.axes[atom.id].extent); });
      outer = -1;  // a longer axis may have new partners
    }
  }
}

void drop_unit_axes(Kernel& kernel) {
  std::vector<int> number;
  int kept = 0;
  for (const Kernel::Axis& axis : kernel.axes) number.push_back(axis.extent > 1 ? kept++ : -1);
  std::erase_if(kernel.axes, [](const Kernel::Axis& axis) { return axis.extent == 1; });
  substitute(kernel, AtomKind::Axis,
             [&](auto& atom) { return Index::axis(number[atom.id], atom.extent); });
}

}  // namespace

std::string Expr::text() const {
  std::string text = std::string(name_of(dtype)) + " ";
  switch (kind) {
    case Kind::Constant:
      text += to_string(is_float(dtype) ? std::bit_cast<int64_t>(constant.real) : constant.integer);
      break;
    case Kind::Load:
      text += (is_fixed ? "fixed b" : "b") + to_string(buffer) + "[" + index.text() + "]";
      break;
    case Kind::Position: text += "position " + index.text(); break;
    case Kind::Inside: text += index.text() + " inside " + to_string(limit); break;
    case Kind::Apply: text += definition(fn).name; break;
    case Kind::Reduce: text += "reduce " + std::string(name_of(reducer)); break;
    case Kind::Repair:
      text += "repair {" + repair->text() + "}[" + index.text() + "]";
      std::ranges::replace(text, '\n', ';');
      break;
  }
  for (int argument : arguments) text += " e" + to_string(argument);
  return text;
}

AxisSet Kernel::with_role(AxisKind kind) const {
  AxisSet set = 0;
  for (int a = 0; a < rank(); ++a) set |= AxisSet{axes[a].kind == kind} << a;
  return set;
}

std::string Kernel::text() const {
  std::string text = "axes";
  for (const Axis& axis : axes)
    text += " " + to_string(axis.extent) + "pro"[static_cast<int>(axis.kind)];
  for (size_t e = 0; e < exprs.size(); ++e) text += "\ne" + to_string(e) + " = " + exprs[e].text();
  for (int guard : guards) text += "\nguard e" + to_string(guard);
  for (const TermMask& mask : masks)
    text += "\nmask b" + to_string(mask.buffer) + "[" + mask.index.text() + "]";
  for (const Store& store : stores) {
    text += "\nb" + to_string(store.buffer) + "[" + store.index.text() + "] " +
            std::string(name_of(store.joining)) + " e" + to_string(store.value);
  }
  return text + "\n";
}

Dependencies::Dependencies(const Kernel& kernel) {
  require(kernel.rank() <= kMaxAxes, "a kernel has more than ", kMaxAxes, " axes");
  const AxisSet reduced = kernel.with_role(Kernel::AxisKind::Reduced);
  for (const Expr& expr : kernel.exprs) {
    AxisSet axes = of(expr.index);
    for (int argument : expr.arguments) axes |= axes_[argument];
    // Each point has its own sum, since the guards may differ where the terms do not.
    axes_.push_back(expr.kind == Expr::Kind::Reduce ? ~reduced : axes);
  }
}

AxisSet Dependencies::of(const Index::Atom& atom) const {
  switch (atom.kind) {
    case AtomKind::Axis: return AxisSet{1} << atom.id;
    case AtomKind::Data: return axes_[atom.id];
    case AtomKind::Quotient: return of(*atom.dividend);
    case AtomKind::Counter: break;
  }
  return 0;
}

AxisSet Dependencies::of(const Index& index) const {
  AxisSet axes = 0;
  for (const Index::Term& term : index.terms()) axes |= of(term.atom);
  return axes;
}

std::optional<int64_t> Dependencies::stride(const Index& index, int axis) const {
  for (const Index::Term& term : index.terms()) {
    if (term.atom.kind != AtomKind::Axis && has(of(term.atom), axis)) return std::nullopt;
  }
  return index.coefficient(axis);
}

std::vector<bool> needed_by(const Kernel& kernel, const std::vector<int>& roots,
                            bool through_reductions) {
  std::vector<bool> needed(kernel.exprs.size());
  for (int root : roots) needed[root] = true;
  for (size_t e = needed.size(); e-- > 0;) {
    const Expr& expr = kernel.exprs[e];
    if (!needed[e] || (expr.kind == Expr::Kind::Reduce && !through_reductions)) continue;
    for (int argument : expr.arguments) needed[argument] = true;
    expr.index.for_each_level([&](const Index& level, int64_t) {
      for (const Index::Term& term : level.terms()) {
        if (term.atom.kind == AtomKind::Data) needed[term.atom.id] = true;
      }
    });
  }
  return needed;
}

void normalize(Kernel& kernel, int minor_axis, int lanes) {
  drop_unused_exprs(kernel);
  while (split_once(kernel, minor_axis, lanes)) {
  }
  merge_axes(kernel);
  drop_unit_axes(kernel);
}

}  // namespace tremula
