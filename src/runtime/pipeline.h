#pragma once

#include <functional>

#include "plan/plan.h"

namespace tremula {

/// Runs a staged loop with one thread for each group of cores. Each takes the latest of its legs
/// that is ready, so forward and backward interleave. After a failure, the turns before it finish
/// and the error is thrown here.
///
/// `poll` is called on this thread between legs. Returns false, having run nothing, if another
/// caller has the threads.
bool run_pipeline(const Step& loop, const std::function<void(int leg, int64_t turn)>& run_leg,
                  const std::function<void()>& poll);

}  // namespace tremula
