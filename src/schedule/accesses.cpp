#include "schedule/accesses.h"

#include <algorithm>
#include <limits>
#include <map>

namespace tremula {
namespace {

double reach_of(const Accesses::Access& access) {
  return (access.index->highest() - access.index->lowest() + 1.0) * access.bytes;
}

}  // namespace

Accesses::Accesses(const Kernel& kernel, const Costs& costs)
    : kernel(kernel), costs(costs), dependencies(kernel) {
  std::vector<int> terms_of_sums;
  for (const Expr& expr : kernel.exprs) {
    if (expr.kind == Expr::Kind::Reduce) terms_of_sums.push_back(expr.arguments[0]);
  }
  const std::vector<bool> reducing = needed_by(kernel, terms_of_sums, false);
  for (int e = 0; e < std::ssize(kernel.exprs); ++e) {
    const Expr& expr = kernel.exprs[e];
    if (expr.kind != Expr::Kind::Load) continue;
    all.push_back({&expr.index, dependencies.of(expr.index), size_of(expr.dtype), e, reducing[e]});
  }
  for (const Store& store : kernel.stores) {
    all.push_back({&store.index, dependencies.of(store.index),
                   size_of(kernel.exprs[store.value].dtype), -1, false});
  }
  for (int guard : kernel.guards) guarded |= dependencies.of(guard);
  for (const Kernel::Axis& axis : kernel.axes) {
    (axis.kind == Kernel::AxisKind::Reduced ? terms : points) *= static_cast<double>(axis.extent);
  }
}

double Accesses::cycles(const Access& access, int axis, int lanes) const {
  const std::optional<int64_t> stride = dependencies.stride(*access.index, axis);
  if (stride == 0) return 0.5;
  return stride == 1 ? 1 : lanes * costs.gathered_lane;
}

double Accesses::footprint(const Access& access, const Dims& sizes, double per_run) const {
  // From the finest stride up: an axis either lengthens a dense run or repeats it.
  std::vector<std::pair<double, double>> steps;
  for (int a = 0; a < kernel.rank(); ++a) {
    if (!has(access.axes, a)) continue;
    const int64_t stride = std::abs(dependencies.stride(*access.index, a).value_or(1 << 20));
    steps.emplace_back(stride * access.bytes, sizes[a]);
  }
  std::ranges::sort(steps);
  double run = access.bytes;
  double repeats = 1;
  for (auto [stride, count] : steps) {
    if (stride <= std::max<double>(run, kLineBytes)) {
      run += stride * (count - 1);
    } else {
      repeats *= count;
    }
  }
  return (std::max<double>(run, kLineBytes) + per_run) * repeats;
}

double Accesses::least_traffic() const {
  Dims extents;
  for (const Kernel::Axis& axis : kernel.axes) extents.push_back(axis.extent);
  std::map<int, double> read;
  double total = 0;
  for (const Access& access : all) {
    const double bytes = std::min(footprint(access, extents), reach_of(access));
    if (access.load < 0) {
      total += bytes;
    } else {
      double& most = read[kernel.exprs[access.load].buffer];
      most = std::max(most, bytes);
    }
  }
  for (const auto& [buffer, bytes] : read) total += bytes;
  return total;
}

std::vector<int> Accesses::by_stride(bool reduced) const {
  // The access that moves the most bytes decides; the others break ties.
  std::vector<Access> ranked = all;
  Dims extents;
  for (const Kernel::Axis& axis : kernel.axes) extents.push_back(axis.extent);
  std::ranges::stable_sort(ranked, std::greater<>(), [&](const Access& access) {
    return std::min(footprint(access, extents), reach_of(access)) * (access.load < 0 ? 1.5 : 1);
  });
  auto strides = [&](int axis) {
    Dims key = {reduced && has(guarded, axis)};
    for (const Access& access : ranked) {
      int64_t stride = std::abs(access.index->coefficient(axis));
      // Along an axis that only its indices follow, a gather or scatter moves in their units.
      for (const auto& [atom, unit] : access.index->terms()) {
        if (!stride && atom.kind == Index::Atom::Kind::Data && has(dependencies.of(atom), axis))
          stride = std::abs(unit);
      }
      key.push_back(stride ? stride : std::numeric_limits<int64_t>::max());
    }
    return key;
  };
  std::vector<int> order;
  for (int a = 0; a < kernel.rank(); ++a) {
    if ((kernel.axes[a].kind == Kernel::AxisKind::Reduced) == reduced) order.push_back(a);
  }
  std::ranges::stable_sort(order, std::greater<>(), strides);
  return order;
}

int Accesses::storing_axis(AxisSet allowed, const Target& target) const {
  int best = -1;
  double least = std::numeric_limits<double>::infinity();
  for (int axis = -1; axis < kernel.rank(); ++axis) {
    if (axis >= 0 && (!has(allowed, axis) || kernel.axes[axis].kind != Kernel::AxisKind::Parallel))
      continue;
    const int lanes = axis < 0 ? 1 : target.lanes() / 4;  // a tile is only a few points long
    double cost = static_cast<double>(kernel.exprs.size()) / 2;
    for (const Access& access : all) {
      if (!access.reducing) cost += cycles(access, axis, lanes);
    }
    if (cost / lanes < least) {
      least = cost / lanes;
      best = axis;
    }
  }
  return best;
}

}  // namespace tremula
