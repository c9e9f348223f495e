#include "schedule/register_tile.h"

#include <algorithm>
#include <array>
#include <limits>

namespace tremula {
namespace {

constexpr int64_t kMaxUnroll = 28;
// With more, LLVM may spill a sum and then move all the others in each step.
constexpr int kMostRegisters = 30;

/// Up to three axes are unrolled: the vector axis, counted in vectors, and two more.
using Unrolled = std::array<int, 3>;
using Counts = std::array<int64_t, 3>;

class Search {
 public:
  Search(const std::vector<ContractionAxis>& axes, int vector_axis, int lanes, const Target& target)
      : costs_(target.costs),
        axes_(axes),
        vector_axis_(vector_axis),
        registers_(std::min(target.registers(), kMostRegisters)),
        lanes_(lanes) {
    double unguarded_steps = 1;
    for (int a = 0; a < std::ssize(axes); ++a) {
      const auto count = static_cast<double>(units(a));
      (axes[a].reduced ? steps_ : results_) *= count;
      if (axes[a].reduced && !axes[a].guarded) unguarded_steps *= count;
    }
    if (std::ranges::any_of(axes, &ContractionAxis::guarded))
      guard_ = costs_.guard / unguarded_steps;
    strided_sums_ = std::ranges::all_of(
        axes, [](const ContractionAxis& a) { return !a.reduced || a.far_apart; });
  }

  RegisterTile run() {
    std::vector<int> free = {-1, -1};
    for (int a = 0; a < std::ssize(axes_); ++a) {
      if (a != vector_axis_ && !axes_[a].reduced && !axes_[a].guarded && units(a) > 1)
        free.push_back(a);
    }
    const int lanes_axis = across_lanes() ? -1 : vector_axis_;
    for (size_t i = 0; i < free.size(); ++i) {
      for (size_t j = i + 1; j < free.size(); ++j) try_sizes({lanes_axis, free[i], free[j]});
    }
    return best_;
  }

 private:
  bool across_lanes() const { return vector_axis_ >= 0 && axes_[vector_axis_].reduced; }

  int64_t units(int axis) const {
    if (axis < 0) return 1;
    return ceil_div(axes_[axis].extent, axis == vector_axis_ ? lanes_ : 1);
  }

  int64_t loads(const Unrolled& unrolled, const Counts& counts,
                bool ContractionAxis::* operand) const {
    int64_t total = 1;
    for (int k = 0; k < 3; ++k) {
      if (unrolled[k] >= 0 && axes_[unrolled[k]].*operand) total *= counts[k];
    }
    return total;
  }

  /// One operand's loads stay in registers while the other's stream past.
  bool fits(const Unrolled& unrolled, const Counts& counts) const {
    const int64_t held = std::min(loads(unrolled, counts, &ContractionAxis::in_lhs),
                                  loads(unrolled, counts, &ContractionAxis::in_rhs));
    return counts[0] * counts[1] * counts[2] + held + 1 <= registers_;
  }

  /// How many cache lines the broadcasts of each step begin.
  double new_lines(const Unrolled& unrolled, const Counts& counts) const {
    if (!strided_sums_) return 0;
    int64_t lines = 1;
    for (int k = 0; k < 3; ++k) {
      if (unrolled[k] >= 0 && axes_[unrolled[k]].far_apart) lines *= counts[k];
    }
    return static_cast<double>(lines);
  }

  double tile_cycles(const Unrolled& unrolled, const Counts& counts) const {
    const auto sums = static_cast<double>(counts[0] * counts[1] * counts[2]);
    double all_loads = 0;
    double step = costs_.loop_overhead + guard_ + costs_.new_line * new_lines(unrolled, counts);
    for (auto operand : {&ContractionAxis::in_lhs, &ContractionAxis::in_rhs}) {
      const auto count = static_cast<double>(loads(unrolled, counts, operand));
      all_loads += count;
      step += count * (vector_axis_ >= 0 && axes_[vector_axis_].*operand ? costs_.vector_load
                                                                         : costs_.broadcast);
    }
    step += std::max({sums / costs_.per_cycle, all_loads / costs_.per_cycle, costs_.latency});
    return steps_ * step + costs_.tile_setup +
           sums * (across_lanes() ? costs_.finish_across_lanes : costs_.finish_vector);
  }

  /// Counts the smaller tiles at the far edges too.
  double total_cycles(const Unrolled& unrolled, const Counts& counts) const {
    double total = 0;
    for (int edges = 0; edges < 8; ++edges) {
      double tiles = results_;
      Counts actual = counts;
      for (int k = 0; k < 3; ++k) {
        const int64_t all = units(unrolled[k]);
        const bool edge = (edges >> k) & 1;
        if (edge) actual[k] = all % counts[k];
        const int64_t repeats = edge ? actual[k] > 0 : all / counts[k];
        tiles *= static_cast<double>(repeats) / static_cast<double>(all);
      }
      // Each kind of edge is more code to compile, so a tie goes to the tile that divides.
      if (tiles > 0) total += tiles * tile_cycles(unrolled, actual) * (edges ? 1.02 : 1);
    }
    // A ragged last panel also shares out badly among blocks.
    return total * (units(unrolled[0]) % counts[0] ? 1.015 : 1);
  }

  void try_sizes(const Unrolled& unrolled) {
    auto most = [&](int k) { return std::min(units(unrolled[k]), kMaxUnroll); };
    for (int64_t x = 1; x <= most(0); ++x) {
      for (int64_t y = 1; y <= most(1); ++y) {
        for (int64_t z = 1; z <= most(2) && fits(unrolled, {x, y, z}); ++z) {
          consider(unrolled, {x, y, z});
        }
      }
    }
  }

  void consider(const Unrolled& unrolled, const Counts& counts) {
    const double cycles = total_cycles(unrolled, counts);
    if (cycles >= best_.cycles) return;
    best_ = {std::vector<int64_t>(axes_.size(), 1), cycles};
    for (int k = 0; k < 3; ++k) {
      if (unrolled[k] >= 0) best_.sizes[unrolled[k]] = counts[k];
    }
    if (vector_axis_ >= 0) best_.sizes[vector_axis_] *= lanes_;
  }

  const Costs& costs_;
  const std::vector<ContractionAxis>& axes_;
  int vector_axis_;
  int registers_;
  int lanes_;
  double steps_ = 1;
  double results_ = 1;
  double guard_ = 0;
  bool strided_sums_ = false;
  RegisterTile best_{.cycles = std::numeric_limits<double>::infinity()};
};

}  // namespace

RegisterTile best_register_tile(const std::vector<ContractionAxis>& axes, int vector_axis,
                                int lanes, const Target& target) {
  return Search(axes, vector_axis, lanes, target).run();
}

}  // namespace tremula
