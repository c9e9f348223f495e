#pragma once

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

#include "ir/interpreter.h"
#include "plan/plan.h"
#include "runtime/pool.h"
#include "runtime/recording.h"
#include "runtime/section.h"
#include "runtime/state.h"

namespace tremula {

/// What a running program calls back, always on the calling thread. Either may throw.
struct Callbacks {
  HostFunctions host;
  /// Called a few times a second in a long call, when the state shows whole commits only.
  std::function<void()> poll;
  /// If it is set and large enough, its threads do the work between the host's functions.
  OpenMpTeam team;
};

/// Runs a plan in the state's arena. After the first run it allocates nothing and looks nothing up.
class Runner {
 public:
  Runner(const Plan& plan, std::vector<KernelCode> code, State& state);

  /// Inputs and outputs are dense and row-major. The bound variables follow the inputs.
  void run(std::span<void* const> inputs, std::span<void* const> outputs,
           const Callbacks& callbacks);
  /// Takes its part of the state's arena, and puts the state's variables in this plan's layouts,
  /// adding those that are missing.
  void attach();

  /// Later runs add to the recording, unless it is null. Gives the one that it replaces.
  std::shared_ptr<Recording> record(std::shared_ptr<Recording> recording) {
    return std::exchange(recording_, std::move(recording));
  }

 private:
  friend class ChunkTimer;
  using Clock = std::chrono::steady_clock;

  /// What one worker's kernels see.
  struct View {
    std::vector<void*> table;
    Memory counters;
    int64_t* counter(int64_t number) const {
      return reinterpret_cast<int64_t*>(counters.data()) + number;
    }
  };

  /// What a thread runs a command with.
  struct ThreadContext {
    int64_t view = 0;
    int pool = 0;
    int core = 0;
    int groups = 1;           // of a staged loop, which run commands at the same time
    int loop_threads = 0;     // of the parallel loop that it is in
    bool may_borrow = false;  // the team, which is idle now
  };

  /// The commands from one up to the next that calls the host, or to the end of their list.
  struct Stretch {
    size_t length = 0;  // 0 if the first calls the host itself
    int threads = 1;
  };

  void find_versions();
  void find_stretches(std::span<const Command> commands);
  void set_arguments(std::span<void* const> inputs, std::span<void* const> outputs);
  void run_prologue_if_stale();
  void set_address(size_t buffer, void* address);
  /// False if a command left the loop.
  bool run_commands(std::span<const Command> commands, ThreadContext context);
  bool run_in_stretches(std::span<const Command> commands);
  void run_timed(std::span<const Command> commands, ThreadContext context);
  void run_untimed(std::span<const Command> commands, ThreadContext context);
  /// False if it was told to stop.
  bool run_chunk(const Command& command, int64_t chunk, ThreadContext context, int thread);
  void run_kernel_tasks(const Command& command, int64_t begin, int64_t end, const View& view);
  bool run_loop_tasks(const Command& loop, int64_t begin, int64_t end, int thread);
  void run_call(const Command& command, ThreadContext context);
  void call_host(const Command& command, std::span<void*> addresses, const View& view);
  static void run_routine(const Routine& routine, std::span<void* const> buffers, int pool);
  void run_loop(const Command& loop, ThreadContext context);
  bool run_staged_loop(const Command& loop);
  void poll();
  /// For a share of the pool's work, on any thread. `throw_if_stopped` follows the work.
  bool should_stop();
  void throw_if_stopped();

  const Plan& plan_;
  std::vector<KernelCode> code_;
  State& state_;
  int64_t arrangement_ = -1;
  std::byte* arena_ = nullptr;
  Memory streamed_arena_;
  std::vector<std::shared_ptr<Memory>> derived_;
  std::vector<const int64_t*> prologue_versions_;  // of the variables that it reads
  int64_t prologue_version_ = -1;                  // their sum, when it last ran
  std::vector<int64_t*> written_versions_;
  std::vector<View> views_;
  std::vector<std::unique_ptr<Section>> sections_;  // by their first commands
  std::vector<Stretch> stretches_;                  // by their first commands
  std::vector<std::pair<size_t, size_t>> bound_;    // a buffer, and its place among the variables
  size_t bound_count_ = 0;
  std::vector<size_t> arguments_;  // the buffers that are inputs or outputs
  const Callbacks* callbacks_ = nullptr;
  std::thread::id caller_;
  std::atomic<bool> stopping_ = false;
  std::exception_ptr reason_to_stop_;
  Clock::time_point next_poll_;
  std::shared_ptr<Recording> recording_;
};

}  // namespace tremula
