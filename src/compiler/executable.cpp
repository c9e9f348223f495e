#include "compiler/executable.h"

#include <algorithm>
#include <cstring>

#include "codegen/machine_code.h"
#include "compiler/memory_need.h"
#include "ir/error.h"
#include "ir/verifier.h"
#include "lower/lower.h"
#include "passes/passes.h"

namespace tremula {
namespace {

void report(const CompileOptions& options, std::string_view phase, double done) {
  if (options.progress) options.progress(phase, done);
}

void verify_after(std::string_view pass, const Program& program) try {
  verify(program);
} catch (const InternalError& error) {
  throw InternalError(cat("after ", pass, ": ", error.what()));
}

int loop_depth(const Block& block) {
  int depth = 0;
  for (const auto& node : block.nodes) {
    if (node->body) depth = std::max(depth, 1 + loop_depth(*node->body));
  }
  return depth;
}

}  // namespace

Program tidy(const Program& program) {
  Program current = simplify(program);
  while (true) {
    std::optional<Program> next = untangle_loops(current);
    if (!next) next = defer_work(current);
    if (!next) return current;
    verify_after("tidying", *next);
    current = simplify(*next);
  }
}

Program fold(const Program& program, const CompileOptions& options) {
  Program current = tidy(program);
  for (int level = loop_depth(current.main); level > 0; --level) {
    report(options, "optimize", 0);
    current = simplify(fold_batches(current, options.fold_budget_bytes));
    verify_after("fold_batches", current);
  }
  return current;
}

Program optimize(const Program& program, const CompileOptions& options) {
  Program current = fold(program, options);
  auto then = [&](std::string_view name, auto pass, const auto&... arguments) {
    report(options, "optimize", 0);
    current = pass(current, arguments...);
    verify_after(name, current);
  };
  bool staged = false;
  walk(current.main, [&](Value node) { staged |= node->attrs.in_flight > 0; });
  if (options.tile_samples && !staged) then("tile_samples", tile_samples, options.target);
  if (options.winograd) then("apply_winograd", apply_winograd, options.target);
  then("pad_convolutions", pad_convolutions, options.target);
  then("simplify", simplify);
  then("recompute", recompute, options.recompute);
  then("send_early", send_early);
  then("choose_layouts", choose_layouts, options.target);
  return current;
}

Executable::Executable(std::shared_ptr<const Program> program, std::shared_ptr<State> state,
                       const CompileOptions& options)
    : program_(std::move(program)), state_(std::move(state)) {
  verify(*program_);
  if (options.interpret) {
    for (const Variable& variable : program_->variables) {
      if (!variable.is_bound) state_->arrange(variable, row_major_strides(variable.type.shape));
    }
    return;
  }
  report(options, "optimize", 0);
  const Program optimized = optimize(*program_, options);
  report(options, "plan", 0);
  plan_ = lower(optimized, options.target);
  place_buffers(plan_, state_->streaming());
  check_memory(plan_);
  check_that_it_fits(plan_, *state_);
  plan_pauses(plan_);
  report(options, "generate code", 0);
  code_ =
      std::make_unique<MachineCode>(plan_, options.target, options.cache, options.library.get(),
                                    [&](double done) { report(options, "generate code", done); });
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
    const std::vector<Tensor> results = interpret(*program_, arguments, variables, host);
    for (size_t i = 0; i < results.size(); ++i)
      std::memcpy(outputs[i], results[i].data(), results[i].type().bytes());
  } catch (...) {
    keep_variables();
    throw;
  }
  keep_variables();
}

}  // namespace tremula
