#include "compiler/scaling.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "ir/error.h"

namespace tremula {

std::vector<TimedPlan> time_plans(const Executable& executable,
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
  std::vector<std::pair<void*, int64_t>> bound;
  for (const Variable& variable : program.variables) {
    if (variable.is_bound) {
      inputs.push_back(zeros(variable.type));
      bound.emplace_back(inputs.back(), variable.type.bytes());
    } else {
      const Memory values(variable.type.bytes());
      // A loss scale of zero would make NaNs, which send Winograd's kernels on their slow path.
      const bool is_setting = variable.role == VariableRole::Setting || variable.type.rank() == 0;
      if (is_setting && executable.state().holds(variable.name))
        executable.state().read(variable.name, variable.type, values.data());
      state->write(variable, values.data());
    }
  }
  std::memset(state->arena(state->arena_bytes()), 0, state->arena_bytes());

  for (int round = 0; round < rounds; ++round) {
    for (ChunkTimer& timer : timers) {
      timer.run(inputs, outputs, poll);
      // Their update takes its settings as inputs, and so may have divided by zero.
      for (const auto& [address, bytes] : bound) std::memset(address, 0, bytes);
    }
  }
  const int64_t cache_bytes = executable.options().target.l2_bytes;
  std::vector<TimedPlan> timed;
  for (size_t i = 0; i < timers.size(); ++i) {
    const Plan& plan = executables[i].plan();
    timed.push_back({plan, timers[i].medians(), trace_traffic(plan, cache_bytes, poll)});
  }
  return timed;
}

}  // namespace tremula
