#include "runtime/replay.h"

#include <algorithm>
#include <bit>
#include <ctime>
#include <numeric>

#include "ir/error.h"

namespace tremula {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kTimedIterations = 3;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

double median(std::vector<double> samples) {
  if (samples.empty()) return 0;
  std::ranges::sort(samples);
  return samples[(samples.size() - 1) / 2];
}

class Replayer {
 public:
  Replayer(const Plan& plan, const ChunkSeconds& seconds, const Traffic& traffic,
           const Interconnect& interconnect)
      : seconds_(seconds), traffic_(traffic), interconnect_(interconnect) {
    result_.commands.resize(plan.command_count);
    add(std::span(plan.commands).subspan(plan.prologue_commands), 1);
  }

  Replay take() { return std::move(result_); }

 private:
  void add(std::span<const Command> commands, double runs) {
    while (!commands.empty()) {
      const Command& first = commands[0];
      const std::span<const Command> section = commands.first(std::max(first.section_commands, 1));
      commands = commands.subspan(section.size());
      if (first.kind != Command::Kind::Loop || first.workers) {
        add_section(section, runs);
      } else {
        const bool may_end =
            std::ranges::count(first.body, Command::Kind::Exit, &Command::kind) > 0;
        add(first.body, may_end ? runs : runs * static_cast<double>(first.iterations));
      }
    }
  }

  /// The times of its chunks, which one core alone took without any other's lines or competition.
  std::vector<double> with_traffic(const Command& command, int threads) const {
    std::vector<double> chunks = seconds_[command.id];
    for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
      const auto [moved, far] = traffic_[command.id][chunk];
      chunks[chunk] =
          std::max(chunks[chunk] + moved * interconnect_.line_seconds,
                   (moved + far) * kLineBytes * threads / interconnect_.bytes_per_second);
    }
    return chunks;
  }

  void add_section(std::span<const Command> section, double runs) {
    std::vector<double> clocks(threads_of(section));
    const double handover = interconnect_.handover_seconds;
    // The caller wakes the others one by one.
    for (size_t t = 1; t < clocks.size(); ++t) clocks[t] = handover * static_cast<double>(t + 1);
    if (clocks.size() > 1) clocks[0] = clocks.back() - handover;
    std::vector<double> ends;
    double latest = 0;
    for (const Command& command : section) {
      const int threads = std::max(command.sharing.threads, command.routine.shares);
      const std::span<double> own =
          std::span(clocks).subspan(command.sharing.first_thread, threads);
      for (uint64_t left = command.after; left; left &= left - 1) {
        const int earlier = std::countr_zero(left);
        const Command::Sharing& other = section[earlier].sharing;
        const bool stays = threads == 1 && other.threads == 1 &&
                           other.first_thread == command.sharing.first_thread;
        for (double& clock : own)
          clock = std::max(
              clock, ends[earlier] + (stays ? 0 : interconnect_.signal_seconds(other.threads)));
      }
      share_out(with_traffic(command, threads), own);
      ends.push_back(std::ranges::max(own));
      double end = std::max(latest, ends.back());
      if (&command == &section.back() && clocks.size() > 1)
        end += interconnect_.signal_seconds(static_cast<int>(clocks.size()));
      Replay::Time& time = result_.commands[command.id];
      time.work = runs * std::reduce(seconds_[command.id].begin(), seconds_[command.id].end());
      time.elapsed = runs * (end - latest);
      for (const Misses& misses : traffic_[command.id])
        time.moved_bytes += runs * misses.moved * kLineBytes;
      latest = end;
    }
    result_.seconds += runs * latest;
  }

  /// The thread that is free first takes its own next chunk or, if it has none, another's.
  void share_out(const std::vector<double>& chunks, std::span<double> clocks) const {
    const int64_t threads = std::ssize(clocks);
    auto start_of = [&](int64_t share) { return share_start(std::ssize(chunks), threads, share); };
    Dims next;
    for (int64_t share = 0; share < threads; ++share) next.push_back(start_of(share));
    for (size_t left = chunks.size(); left > 0; --left) {
      const int64_t thread = std::ranges::min_element(clocks) - clocks.begin();
      int64_t share = thread;
      while (next[share] == start_of(share + 1)) share = (share + 1) % threads;
      clocks[thread] +=
          chunks[next[share]++] + (share == thread ? 0 : interconnect_.handover_seconds);
    }
  }

  const ChunkSeconds& seconds_;
  const Traffic& traffic_;
  Interconnect interconnect_;
  Replay result_;
};

}  // namespace

ChunkTimer::ChunkTimer(Runner& runner) : runner_(runner), samples_(runner.plan_.command_count) {}

void ChunkTimer::run(std::span<void* const> inputs, std::span<void* const> outputs,
                     const std::function<void()>& poll) {
  const Callbacks none;
  runner_.callbacks_ = &none;
  runner_.set_arguments(inputs, outputs);
  poll_ = poll;
  const Plan& plan = runner_.plan_;
  time_commands(
      std::span(plan.commands).subspan(std::exchange(has_run_, true) ? plan.prologue_commands : 0));
  runner_.callbacks_ = nullptr;
}

void ChunkTimer::time_commands(std::span<const Command> commands) {
  for (const Command& command : commands) {
    if (command.pauses && poll_) poll_();
    if (command.kind == Command::Kind::Routine) {
      time_routine(command);
    } else if (command.kind == Command::Kind::Kernel || command.workers) {
      for (int64_t chunk = 0; chunk < command.sharing.chunks; ++chunk)
        time_chunk(command, chunk, [&] { runner_.run_chunk(command, chunk, {}, 0); });
    } else if (command.kind == Command::Kind::Loop) {
      for (int64_t iteration = 0; iteration < std::min(command.iterations, kTimedIterations);
           ++iteration) {
        *runner_.views_[0].counter(command.number) = iteration;
        time_commands(command.body);
      }
    }
  }
}

void ChunkTimer::time_routine(const Command& command) try {
  std::vector<void*> addresses;
  addresses.reserve(command.buffers.size());
  for (int buffer : command.buffers) addresses.push_back(runner_.views_[0].table[buffer]);
  for (int share = 0; share < command.routine.shares; ++share)
    time_chunk(command, share, [&] { command.routine.run(addresses, share); });
} catch (const UserError&) {
  // A check may fail on nonsense. Kernels clamp their indices, so they can go on.
  samples_[command.id].clear();
}

void ChunkTimer::time_chunk(const Command& command, int64_t chunk,
                            const std::function<void()>& work) {
  auto& samples = samples_[command.id];
  samples.resize(std::max<size_t>(samples.size(), chunk + 1));
  const double used = thread_seconds();
  const Clock::time_point before = Clock::now();
  const Clock::time_point start = Clock::now();
  work();
  const double reading = std::chrono::duration<double>(start - before).count();
  const double passed = std::max(seconds_since(start) - reading, 0.0);
  // The thread's own clock is slow to read, but it stops while another process has the core.
  samples[chunk].push_back(std::min(passed, thread_seconds() - used));
}

ChunkSeconds ChunkTimer::medians() const {
  ChunkSeconds seconds;
  for (const auto& chunks : samples_)
    std::ranges::transform(chunks, std::back_inserter(seconds.emplace_back()), median);
  return seconds;
}

Replay replay(const Plan& plan, const ChunkSeconds& seconds, const Traffic& traffic,
              const Interconnect& interconnect) {
  return Replayer(plan, seconds, traffic, interconnect).take();
}

}  // namespace tremula
