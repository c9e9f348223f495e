#pragma once

#include "runtime/state.h"

namespace tremula {

/// Throws UserError, with the sizes and the largest tensors, unless the plan's arena, its outputs
/// and the variables that the state still lacks fit in free memory. Otherwise the system would
/// grant them, and kill the process once they are filled.
void check_that_it_fits(const Plan& plan, const State& state);

/// False if memory is short, or if other programs keep much that this one cannot share.
bool can_afford_prologue(const Plan& plan, const State& state);

}  // namespace tremula
