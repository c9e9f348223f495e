#pragma once

#include "compiler/pipeline.h"
#include "plan/encoding.h"

namespace tremula {

/// Gives a program's plans: from the disk cache, or else from the passes, which then run once.
class Planner {
 public:
  /// It keeps references to all three.
  Planner(const Program& program, const CompileOptions& options, const Streaming& streaming);

  /// `prologue` stands for the option of that name.
  Plan plan(bool prologue);

 private:
  Plan plan_anew(bool prologue);

  const Program& program_;
  const CompileOptions& options_;
  const Streaming& streaming_;
  std::optional<Program> optimized_;
};

}  // namespace tremula
