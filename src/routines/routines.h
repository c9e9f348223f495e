#pragma once

#include <functional>
#include <span>

#include "ir/graph.h"

// Checks, scans, sorts and triangular systems. Each of their steps depends on the last, so no
// kernel is generated for them.

namespace tremula {

/// All that a routine follows from.
struct RoutineCall {
  Op op = Op::Check;
  Type operand;  // the first
  Type result;
  Attrs attrs;
  std::shared_ptr<const Origin> origin;
  int threads = 1;
};

struct Routine {
  /// The buffers are dense and row-major: the operands, any result, and any scratch memory.
  std::function<void(std::span<void* const> buffers, int share)> run;
  int shares = 1;  // which may run at the same time
  int64_t scratch_bytes = 0;
  std::shared_ptr<const RoutineCall> call;
};

Routine routine_for(const Node& node, int threads);
Routine routine_for(const std::shared_ptr<const RoutineCall>& call);

}  // namespace tremula
