#pragma once

#include <llvm/Analysis/LoopInfo.h>

namespace tremula {

/// Takes the multiplications out of the addresses in each innermost loop. It stands in for LLVM's
/// pass, whose search takes a quarter of all the time to generate code.
void reduce_strength(const llvm::LoopInfo& loops);

}  // namespace tremula
