#pragma once

#include "codegen/emitter.h"
#include "kernel/kernel.h"

namespace tremula {

/// `fast`, with each lane that is not finite replaced by the sum of `repair` at that lane's point.
/// Finite values cost one comparison and one branch. Lanes that are false in `mask` give zero.
Reg emit_repair(Emitter& e, const Kernel& repair, Reg fast, Reg mask,
                const std::function<Reg()>& emit_points);

}  // namespace tremula
