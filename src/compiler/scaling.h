#pragma once

#include "compiler/executable.h"
#include "runtime/replay.h"

namespace tremula {

/// What `replay` needs.
struct TimedPlan {
  Plan plan;
  ChunkSeconds seconds;
  Traffic traffic;
};

/// Compiles the executable's program again for each count of threads, over a state of its own, and
/// times it on zeros. The plans take turns, so that a noisy machine slows them alike.
std::vector<TimedPlan> time_plans(const Executable& executable,
                                  const std::vector<int>& thread_counts, int rounds,
                                  const std::function<void()>& poll = {});

}  // namespace tremula
