#include "compiler/executable.h"

#include <algorithm>
#include <cstring>

#include "compiler/memory_need.h"
#include "compiler/planner.h"
#include "ir/verifier.h"
#include "passes/passes.h"

namespace tremula {

Executable::Executable(std::shared_ptr<const Program> program, std::shared_ptr<State> state,
                       const CompileOptions& options)
    : program_(std::move(program)),
      state_(std::move(state)),
      options_{.target = options.target,
               .fold_budget_bytes = options.fold_budget_bytes,
               .tile_samples = options.tile_samples,
               .winograd = options.winograd,
               .recompute = options.recompute,
               .prologue = options.prologue} {
  verify(*program_);
  if (options.interpret) {
    masked_ = mask_padding(*program_);
    for (const Variable& variable : program_->variables) {
      if (!variable.is_bound) state_->arrange(variable, row_major_strides(variable.type.shape));
    }
    return;
  }
  Planner planner(*program_, options, state_->streaming());
  plan_ = planner.plan(options.prologue);
  if (plan_.prologue_commands && !can_afford_prologue(plan_, *state_)) plan_ = planner.plan(false);
  check_that_it_fits(plan_, *state_);
  options.report("generate code");
  code_ = std::make_unique<MachineCode>(
      plan_, options.target, options.cache_directory, options.library.get(),
      [&](double done) { options.report("generate code", done); });
  runner_ = std::make_unique<Runner>(plan_, code_->kernels(), *state_);
  runner_->attach();
}

Executable::~Executable() = default;

void Executable::run(std::span<void* const> inputs, std::span<void* const> outputs,
                     const Callbacks& callbacks) {
  if (runner_) return runner_->run(inputs, outputs, callbacks);
  run_interpreter(inputs, outputs, callbacks.host);
}

void Executable::run_interpreter(std::span<void* const> inputs, std::span<void* const> outputs,
                                 const HostFunctions& host) {
  const std::vector<Variable>& declared = program_->variables;
  std::vector<Tensor> arguments;
  std::vector<Tensor> variables;
  std::vector<void*> bound;  // null for the state's own
  arguments.reserve(program_->inputs.size());
  auto given = inputs.begin();
  for (const Type& type : program_->inputs) arguments.emplace_back(type, *given++);
  for (const Variable& variable : declared) {
    bound.push_back(variable.is_bound ? *given++ : nullptr);
    if (variable.is_bound) {
      variables.emplace_back(variable.type, bound.back());
    } else {
      state_->read(variable.name, variable.type, variables.emplace_back(variable.type).data());
    }
  }
  auto keep_variables = [&] {
    for (size_t v = 0; v < declared.size(); ++v) {
      const int64_t bytes = declared[v].type.bytes();
      if (!bound[v]) {
        state_->write(declared[v], variables[v].data());
      } else if (std::memcmp(bound[v], variables[v].data(), bytes) != 0) {  // it may be read-only
        std::memcpy(bound[v], variables[v].data(), bytes);
      }
    }
  };
  try {
    const std::vector<Tensor> results =
        interpret(masked_ ? *masked_ : *program_, arguments, variables, host);
    for (size_t i = 0; i < results.size(); ++i)
      std::memcpy(outputs[i], results[i].data(), results[i].type().bytes());
  } catch (...) {
    keep_variables();
    throw;
  }
  keep_variables();
}

}  // namespace tremula
