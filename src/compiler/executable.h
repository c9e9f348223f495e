#pragma once

#include "codegen/machine_code.h"
#include "runtime/runner.h"

// The engine's API: make a Program (ir/builder.h, step/step.h), compile it over a State, and run
// it.

namespace tremula {

struct CompileOptions {
  Target target = Target::host();
  /// Folding stops at this many bytes of activations, since people accumulate to save memory.
  int64_t fold_budget_bytes = 128 << 20;
  bool tile_samples = true;
  bool winograd = true;
  /// Also where the program has no checkpoints.
  bool recompute = false;
  CacheOptions cache;
  /// Of the programs that this one may share kernels with.
  std::shared_ptr<KernelLibrary> library;
  /// Runs the program as it is on the reference interpreter instead.
  bool interpret = false;
  /// Called as each phase advances, with the share of it that is done. It may throw, to cancel.
  std::function<void(std::string_view phase, double done)> progress;
};

class Executable {
 public:
  Executable(std::shared_ptr<const Program> program, std::shared_ptr<State> state,
             const CompileOptions& options = {});
  ~Executable();

  /// Inputs and outputs are dense and row-major, with the program's types. The bound variables
  /// follow the inputs. If it throws, the state is that of the last commit point. Callers that
  /// share a state take turns.
  void run(std::span<void* const> inputs, std::span<void* const> outputs,
           const Callbacks& callbacks = {});

  const Program& program() const { return *program_; }
  const Plan& plan() const { return plan_; }
  /// Null when interpreting.
  Runner* runner() const { return runner_.get(); }
  const MachineCode* code() const { return code_.get(); }

 private:
  void run_interpreter(std::span<void* const> inputs, std::span<void* const> outputs,
                       const HostFunctions& host);

  std::shared_ptr<const Program> program_;
  std::shared_ptr<State> state_;
  Plan plan_;
  std::unique_ptr<MachineCode> code_;
  std::unique_ptr<Runner> runner_;
};

/// The first passes, which suit any machine and any number of replicas.
Program tidy(const Program& program);
/// Those, and folding: as far as another compiler's input goes.
Program fold(const Program& program, const CompileOptions& options);
/// All the passes, in order.
Program optimize(const Program& program, const CompileOptions& options);

}  // namespace tremula
