#pragma once

#include "codegen/evaluator.h"

// A product leaves out the terms that its kernel's masks call padding.

namespace tremula {

/// True only if all terms of the tile of these `sizes` at `corner` are padding.
Reg is_all_padding(const KernelContext& context, const Regs& corner, const Dims& sizes);

/// A loop along a reduced axis, from `point` to `end`, that jumps over runs of padding.
Regs loop_past_padding(const KernelContext& context, const Schedule& schedule, const Regs& point,
                       int axis, Reg end, int64_t step, Regs partial,
                       const Emitter::LoopBody& body);

}  // namespace tremula
