#pragma once

#include "schedule/schedule.h"

namespace tremula {

/// Where the elements of a packed factor lie. A *panel* holds what one register tile reads, step
/// after step; its rows are whole vectors. A pack holds the panels of one block or, if it is made
/// once, of the whole factor.
struct PackLayout {
  PackLayout(const Schedule::Pack& pack, const Schedule& schedule, const Kernel& kernel);

  /// The position in a panel, for indices that count from the tile's corner.
  Index within_panel() const;

  const Expr* load;  // of the original
  DType dtype;
  std::vector<int> kept;  // the factor's axes
  std::vector<int> reduced;
  Dims sizes;                // of a panel, for each of the kernel's axes
  Dims strides;              // in a panel
  Dims panel_strides;        // to the next tile's panel
  int transposed_axis = -1;  // the original is contiguous along this reduced axis instead
  int64_t elements = 0;
};

/// The load behind a factor of a product, looking through a widening conversion; or -1.
int load_behind(const Kernel& kernel, int expr);
bool can_pack(const Kernel& kernel, int load);
bool is_valid(const Schedule::Pack& pack, const Schedule& schedule, const Kernel& kernel);
/// For a schedule that stores by block.
int64_t scratch_bytes(const Schedule& schedule, const Kernel& kernel);

/// Makes a pack that is made once: it copies buffer 0 to buffer 1.
Kernel packing_kernel(const Schedule::Pack& pack, const Schedule& schedule, const Kernel& kernel);

}  // namespace tremula
