#pragma once

#include "kernel/kernel.h"
#include "target/target.h"

namespace tremula {

/// How a kernel loops. Threads share the tasks; each task is one block.
///
///     for each block of the kept axes:                  a task, sized for the cache
///       for each block of the reduced axes:
///         pack the factors' parts of the block
///         for each tile in the block:                   sized for the registers
///           accumulate the tile's reductions, and spill them
///           after the last reduced block, for each point of the tile: evaluate and store
///
/// With `stores_by_block`, the last line runs once for the whole block instead, in long rows; or
/// once for each *strip* of it, which has one tile along each of the `strip_axes`.
struct Schedule {
  struct Lanes {
    int axis = -1;
    int count = 1;
  };

  Lanes reducing;  // while accumulating; the axis may be a reduced one
  Lanes storing;
  Dims tile;                       // for each axis; along a reduced one, the steps made at once
  Dims block;                      // for each axis, a multiple of the tile
  std::vector<int> kept_order;     // outermost first
  std::vector<int> reduced_order;  // outermost first
  std::vector<int> storing_order;  // the kept axes again, as the stores walk them
  bool stores_by_block = false;
  int strip_axes = 0;  // so many at the front of `kept_order`
  /// What the stores will read (an expression) or write (-1 - its number), if it is likely to be
  /// far from the core. Each tile asks for its part while it accumulates.
  std::vector<int> prefetched;
  /// Factors that come from far away. The tiles of a block together ask for the next block's part,
  /// or those of a strip for the next strip's.
  std::vector<int> fetched_ahead;
  /// A factor whose rows lie too far apart for the hardware to foresee. Each step of the reduction
  /// asks for what lies this many elements past its own.
  struct Lookahead {
    int load;
    int64_t elements;
  };
  std::vector<Lookahead> lookaheads;
  /// A factor that tiles read from a copy, in the order in which they need it. See packing.h.
  struct Pack {
    int expr;  // a load, or a conversion of one
    int minor_axis;
    int lanes;  // of the copying
    bool once;  // the plan's prologue makes the copy, which then is the load's buffer
  };
  std::vector<Pack> packs;
  /// If it has one, both factors are packed for that instruction instead. See dot_tile.h.
  struct Dot {
    int instruction = -1;
    int row_axis = -1;
  };
  Dot dot;
  AxisSet unrolled = 0;  // reduced axes
  int unroll = 1;  // steps in each iteration of a whole tile's sum, which share its prefetches
  /// Loads that are contiguous along this axis instead: they are transposed in square tiles.
  int transposed_axis = -1;
  std::vector<int> transposed_loads;

  int64_t tasks = 1;
  int threads = 1;    // as many as its work pays for
  double cycles = 0;  // an estimate, for one core
  double bytes = 0;   // that it has to read and write

  bool has_dot() const { return dot.instruction >= 0; }
  /// The reduced axes that have several blocks, outermost first.
  std::vector<int> cut_axes(const Kernel& kernel) const;
  /// The sizes of what is stored in one go.
  Dims stored() const;
  /// One line that has every decision.
  std::string text() const;
};

Schedule choose_schedule(const Kernel& kernel, const Target& target);
/// Reads what `Schedule::text` wrote. Throws UserError if that cannot be this kernel's schedule.
Schedule parse_schedule(const std::string& text, const Kernel& kernel, const Target& target);

/// The memory that each thread lends its kernels, for a block's partial sums and packed factors.
inline constexpr int64_t kScratchBytes = (2 << 20) - (8 << 10);

}  // namespace tremula
