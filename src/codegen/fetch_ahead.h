#pragma once

#include "codegen/evaluator.h"

namespace tremula {

/// Among the tiles of a block that read the same part of a factor with these axes.
struct Sharer {
  Reg number;
  int64_t count;
};
Sharer sharer_of(Emitter& e, const Schedule& schedule, AxisSet factor_axes, const Regs& origin,
                 const Regs& corner);

/// Emits one tile's requests for the factors that the schedule fetches ahead. The tile is at
/// `corner` in the block at `origin`, and the block after that is at `next_origin`.
void fetch_ahead(const KernelContext& context, const Schedule& schedule, const Regs& origin,
                 const Regs& corner, const Regs& next_origin);

}  // namespace tremula
