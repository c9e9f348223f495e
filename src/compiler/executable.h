#pragma once

#include "compiler/pipeline.h"
#include "runtime/runner.h"

// The engine's API: make a Program (ir/builder.h, step/step.h), compile it over a State, and run
// it.

namespace tremula {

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
  const std::shared_ptr<const Program>& shared_program() const { return program_; }
  /// Those that choose the plan, without what calls back or is shared.
  const CompileOptions& options() const { return options_; }
  const State& state() const { return *state_; }
  const Plan& plan() const { return plan_; }
  /// Null when interpreting.
  Runner* runner() const { return runner_.get(); }
  const MachineCode* code() const { return code_.get(); }

 private:
  void run_interpreter(std::span<void* const> inputs, std::span<void* const> outputs,
                       const HostFunctions& host);

  std::shared_ptr<const Program> program_;
  std::shared_ptr<State> state_;
  CompileOptions options_;
  std::optional<Program> masked_;  // what the interpreter runs, if sizes vary
  Plan plan_;
  std::unique_ptr<MachineCode> code_;
  std::unique_ptr<Runner> runner_;
};

}  // namespace tremula
