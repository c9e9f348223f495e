#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace tremula {

/// The scatters and updates that work in their operand's buffer, and so cost only what they change.
///
/// A run of them may even work in a variable or a carry, if its end is what the block commits
/// there. It then waits for all that can fail, so nothing that can fail may need it.
struct InPlace {
  explicit InPlace(const Program& program);

  std::unordered_set<Value> overwrites;
  /// They read what is overwritten later, so they cannot wait to be computed where they are used.
  std::unordered_set<Value> early_readers;
  /// They follow a write to a variable or a carry, and so come after the rest of their block.
  std::unordered_set<Value> late;
};

}  // namespace tremula
