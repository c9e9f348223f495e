#pragma once

#include <functional>

#include "plan/plan.h"

namespace tremula {

/// The cache lines that one run of a chunk lacks in its core's own cache.
struct Misses {
  double moved = 0;  // another core has them
  double far = 0;    // no core has them
};
/// By command and then by chunk or, for a routine, by share.
using Traffic = std::vector<std::vector<Misses>>;

/// Follows each line through a call, in which each thread runs its own shares on its own core. An
/// index that depends on data counts as 0.
Traffic trace_traffic(const Plan& plan, int64_t cache_bytes, const std::function<void()>& poll);

}  // namespace tremula
