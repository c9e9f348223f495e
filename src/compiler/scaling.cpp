#include "compiler/scaling.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "ir/error.h"

namespace tremula {

std::vector<Prediction> predict_scaling(const Executable& executable,
                                        const std::vector<int>& thread_counts, int rounds,
                                        const std::function<void()>& poll) {
  if (!executable.runner())
    throw UserError("The interpreter has no kernels to time. Unset TREMULA_INTERPRET.");
  for_each_command(executable.plan().commands, [](const Command& command) {
    if (!command.segments.empty())
      throw UserError("Scaling is not predicted for exact placement. Unset TREMULA_PLACEMENT.");
  });
  const Program& program = executable.program();
  const auto state = std::make_shared<State>();
  std::deque<Executable> executables;
  std::vector<ChunkTimer> timers;
  for (int threads : thread_counts) {
    CompileOptions options = executable.options();
    options.target.threads = threads;
    if (poll) options.progress = [&](std::string_view, double) { poll(); };
    timers.emplace_back(
        *executables.emplace_back(executable.shared_program(), state, options).runner());
  }

  std::vector<Memory> memory;
  auto zeros = [&](const Type& type) {
    // Untouched pages would all be one page in the cache.
    return std::memset(memory.emplace_back(type.bytes()).data(), 0, type.bytes());
  };
  std::vector<void*> inputs;
  std::vector<void*> outputs;
  std::ranges::transform(program.inputs, std::back_inserter(inputs), zeros);
  std::ranges::transform(program.main.results, std::back_inserter(outputs), zeros, &Node::type);
  for (const Variable& variable : program.variables) {
    if (variable.is_bound) {
      inputs.push_back(zeros(variable.type));
    } else {
      state->write(variable, Memory(variable.type.bytes()).data());
    }
  }
  std::memset(state->arena(state->arena_bytes()), 0, state->arena_bytes());

  for (int round = 0; round < rounds; ++round) {
    for (ChunkTimer& timer : timers) timer.run(inputs, outputs, poll);
  }
  const double handover = measure_handover_seconds();
  std::vector<Prediction> predictions;
  for (size_t i = 0; i < timers.size(); ++i) {
    const Plan& plan = executables[i].plan();
    predictions.push_back({plan, replay(plan, timers[i], handover)});
  }
  return predictions;
}

}  // namespace tremula
