#pragma once

#include "runtime/runner.h"
#include "runtime/traffic.h"
#include "target/interconnect.h"

// How long a plan would take on more cores than there are: each chunk is timed on one core, and the
// sections are replayed with those times, and with the cost of the lines that each core lacks.

namespace tremula {

/// By command and then by chunk or, for a routine, by share.
using ChunkSeconds = std::vector<std::vector<double>>;

/// Runs a plan's chunks one at a time. It skips host calls and most iterations of loops, so it
/// leaves nonsense in the runner's state.
class ChunkTimer {
 public:
  explicit ChunkTimer(Runner& runner);

  void run(std::span<void* const> inputs, std::span<void* const> outputs,
           const std::function<void()>& poll);
  ChunkSeconds medians() const;

 private:
  void time_commands(std::span<const Command> commands);
  void time_routine(const Command& command);
  void time_chunk(const Command& command, int64_t chunk, const std::function<void()>& work);

  Runner& runner_;
  std::function<void()> poll_;
  bool has_run_ = false;
  std::vector<std::vector<std::vector<double>>> samples_;  // by command and chunk
};

struct Replay {
  /// Of one command, over all its runs.
  struct Time {
    double work = 0;         // of all threads together
    double elapsed = 0;      // by which it delays the end
    double moved_bytes = 0;  // from one core to another
  };
  double seconds = 0;
  std::vector<Time> commands;  // by their ids
};

/// One call, without the prologue. A loop that may end early counts one iteration.
Replay replay(const Plan& plan, const ChunkSeconds& seconds, const Traffic& traffic,
              const Interconnect& interconnect);

}  // namespace tremula
