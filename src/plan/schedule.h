#pragma once

#include "plan/kernel.h"
#include "target/target.h"

namespace tremula {

/// How a kernel loops. Threads share the tasks; each task is one block.
///
///     for each block of the kept axes:                  a task, sized for the cache
///       for each block of the outermost reduced axis:
///         for each tile in the block:                   sized for the registers
///           accumulate the tile's reductions, and spill them to the stack
///           after the last reduced block, for each point of the tile: evaluate and store
///
/// With `stores_by_block`, the last line runs once for the whole block instead, in long rows.
struct Schedule {
  struct Lanes {
    int axis = -1;
    int count = 1;
  };

  Lanes reducing;  // while accumulating; the axis may be a reduced one
  Lanes storing;
  Dims tile;                       // for each axis
  Dims block;                      // for each axis, a multiple of the tile
  std::vector<int> kept_order;     // outermost first
  std::vector<int> reduced_order;  // outermost first
  std::vector<int> storing_order;  // the kept axes again, as the stores walk them
  bool stores_by_block = false;
  /// What the stores will read (an expression) or write (-1 - its number), if it is likely to be
  /// far from the core. Each tile asks for its part while it accumulates.
  std::vector<int> prefetched;
  /// A factor whose rows lie too far apart for the hardware to foresee. Each step of the reduction
  /// asks for what lies this many elements past its own.
  struct Lookahead {
    int load;
    int64_t elements;
  };
  std::vector<Lookahead> lookaheads;
  AxisSet unrolled = 0;  // reduced axes
  /// Loads that are contiguous along this axis instead: they are transposed in square tiles.
  int transposed_axis = -1;
  std::vector<int> transposed_loads;

  int64_t tasks = 1;
  int threads = 1;   // just one, unless it is long enough to pay for waking the others
  double bytes = 0;  // that it has to read and write

  std::string text() const;
};

Schedule choose_schedule(const Kernel& kernel, const Target& target);

/// The most bytes that a kernel keeps on the stack for a block's partial sums.
inline constexpr int64_t kMaxSpillBytes = 96 << 10;

}  // namespace tremula
