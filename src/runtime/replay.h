#pragma once

#include "runtime/runner.h"

// How long a plan would take on more cores than there are: each chunk is timed on one core, and the
// sections are replayed with those times. Shared caches and memory bandwidth are left out.

namespace tremula {

/// Runs a plan's chunks one at a time. It skips host calls and most turns of loops, so it leaves
/// nonsense in the runner's state.
class ChunkTimer {
 public:
  explicit ChunkTimer(Runner& runner);

  void run(std::span<void* const> inputs, std::span<void* const> outputs,
           const std::function<void()>& poll);
  /// The median of each of the step's chunks or, for a routine, of its shares.
  std::vector<double> seconds_of(const Step& step) const;

 private:
  void time_steps(std::span<const Step> steps);
  void time_routine(const Step& step);
  void time_chunk(const Step& step, int64_t chunk, const std::function<void()>& work);

  Runner& runner_;
  std::function<void()> poll_;
  bool has_run_ = false;
  std::vector<std::vector<std::vector<double>>> samples_;  // by step and chunk
};

/// How long one core takes to see what another wrote.
double measure_handover_seconds();

struct Replay {
  /// Of one step, over all its runs.
  struct Time {
    double work = 0;     // of all threads together
    double elapsed = 0;  // by which it delays the end
  };
  double seconds = 0;
  std::vector<Time> steps;  // by their ids
};

/// One call, without the prologue. A loop that may end early counts one turn.
Replay replay(const Plan& plan, const ChunkTimer& timer, double handover_seconds);

}  // namespace tremula
