#pragma once

#include "schedule/schedule.h"

// What the two schedulers share.

namespace tremula {

/// A kernel's loads and stores, and what they cost.
class Accesses {
 public:
  struct Access {
    const Index* index;
    AxisSet axes;
    int bytes;
    int load;       // the expression, or -1 for a store
    bool reducing;  // made for each term of a reduction
  };

  Accesses(const Kernel& kernel, const Costs& costs);

  /// Cycles that one vector of it takes, with lanes along `axis`.
  double cycles(const Access& access, int axis, int lanes) const;
  /// Cache bytes that it touches in a block of these sizes, plus `per_run` for each contiguous run.
  double footprint(const Access& access, const Dims& sizes, double per_run = 0) const;
  /// The bytes that it moves if it reads and writes each buffer just once.
  double least_traffic() const;
  /// The axes of a kind, with those that the accesses stride furthest along first.
  std::vector<int> by_stride(bool reduced) const;
  /// The best axis for the stores' lanes among `allowed`.
  int storing_axis(AxisSet allowed, const Target& target) const;

  const Kernel& kernel;
  const Costs& costs;
  Dependencies dependencies;
  std::vector<Access> all;
  AxisSet guarded = 0;
  double points = 1;  // of the kept axes
  double terms = 1;   // of the reduced axes
};

/// Empty unless the kernel's one reduction is a sum of products of two loads.
std::optional<Schedule> schedule_contraction(const Accesses& accesses, const Target& target);
/// For a depthwise convolution or its gradients, whose factors both fill the lanes: chooses a tile
/// that makes several steps at once, so that overlapping windows share their loads.
void slide_window(const Accesses& accesses, std::span<const Accesses::Access> factors,
                  const Target& target, Schedule& schedule);
Schedule schedule_loops(const Accesses& accesses, const Target& target);

/// Whether each block of a sum with one axis is a multiple of so many steps.
inline bool divides_sum(int steps, const Schedule& s, const Kernel& kernel) {
  return s.block[s.reduced_order[0]] % steps == 0 &&
         kernel.axes[s.reduced_order[0]].extent % steps == 0;
}

/// The block size that cuts an axis into `pieces` nearly equal runs of whole tiles.
inline int64_t block_for(int64_t extent, int64_t tile, int64_t pieces) {
  return ceil_div(ceil_div(extent, tile), pieces) * tile;
}

}  // namespace tremula
