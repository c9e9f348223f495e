#pragma once

#include "codegen/machine_code.h"

// From a program to a plan.

namespace tremula {

struct CompileOptions {
  Target target = Target::host();
  /// Folding stops at this many bytes of activations, since people accumulate to save memory.
  int64_t fold_budget_bytes = 128 << 20;
  bool tile_samples = true;
  bool winograd = true;
  /// Also where the program has no checkpoints.
  bool recompute = false;
  std::string cache_directory;  // for plans and machine code; empty for no cache
  /// Of the programs that this one may share kernels with.
  std::shared_ptr<KernelLibrary> library;
  /// Transforms and packs the weights that the program only reads once, which takes memory.
  bool prologue = true;
  ForcedSchedules schedules;
  /// Called with the text of each stage's result, and with its remarks.
  std::function<void(std::string_view stage, const std::string& text, const std::string& remarks)>
      dump;
  /// Runs the program as it is on the reference interpreter instead.
  bool interpret = false;
  /// Called as each phase advances, with the share of it that is done. It may throw, to cancel.
  std::function<void(std::string_view phase, double done)> progress;

  void report(std::string_view phase, double done = 0) const {
    if (progress) progress(phase, done);
  }
};

struct Pass {
  std::string_view name;
  /// Empty if it changes nothing.
  std::optional<Program> (*run)(const Program&, const CompileOptions&);
};

/// In the order in which `optimize` runs them. Those that the options turn off change nothing.
std::span<const Pass> all_passes();

/// The first passes, which suit any machine and any number of replicas.
Program tidy(const Program& program);
/// Those, and folding: as far as another compiler's input goes.
Program fold(const Program& program, const CompileOptions& options);
/// All the passes, in order.
Program optimize(const Program& program, const CompileOptions& options);
/// The rest of the way, for a program that has been through them.
Plan plan_optimized(const Program& optimized, const CompileOptions& options,
                    const Streaming& streaming);
Plan make_plan(const Program& program, const CompileOptions& options,
               const Streaming& streaming = {});

}  // namespace tremula
