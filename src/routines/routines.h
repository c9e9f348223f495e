#pragma once

#include <functional>
#include <span>

#include "ir/graph.h"

// Checks, scans and sorts. Their loops depend on the data, so no kernel is generated for them.

namespace tremula {

struct Routine {
  /// The buffers are dense and row-major: the operand, any result, and any scratch memory.
  std::function<void(std::span<void* const> buffers, int share)> run;
  int shares = 1;  // which may run at the same time
  int64_t scratch_bytes = 0;
};

Routine routine_for(const Node& node, int threads);

}  // namespace tremula
