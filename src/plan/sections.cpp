// Cuts each list of commands into sections. In one, a command waits only for those that touch its
// memory, and commands that need few threads get different ones, so that they overlap.

#include <algorithm>
#include <bit>
#include <limits>

#include "plan/plan.h"
#include "target/interconnect.h"

namespace tremula {
namespace {

constexpr int64_t kMostChunksEach = 4096;

/// A run of threads.
struct Threads {
  int first = 0;
  int count = 1;

  bool operator==(const Threads&) const = default;
};

struct Touch {
  const Buffer* buffer;
  int64_t end;
  bool writes;
};

bool conflict(const Touch& a, const Touch& b) {
  if ((!a.writes && !b.writes) || a.buffer->kind != b.buffer->kind) return false;
  if (a.buffer->is_in_an_arena()) return a.buffer->offset < b.end && b.buffer->offset < a.end;
  return a.buffer == b.buffer ||
         (!a.buffer->recipe.empty() && a.buffer->recipe == b.buffer->recipe);
}

class SectionPlanner {
 public:
  SectionPlanner(Plan& plan, const Target& target) : plan_(plan), target_(target) {}

  void cut(std::span<Command> commands, int threads) {
    for (Command& command : commands) prepare(command, threads);
    while (!commands.empty()) {
      const std::span<Command> section = commands.first(section_length(commands));
      commands = commands.subspan(section.size());
      if (threads == 1 || !is_shareable(section[0])) continue;
      find_dependencies(section);
      assign_threads(section, threads);
      if (threads_of(section) > 1) {
        section[0].section_commands = static_cast<int>(section.size());
      } else {
        for (Command& command : section) command.after = 0;
      }
    }
  }

 private:
  static bool is_shareable(const Command& command) {
    return command.kind == Command::Kind::Kernel || command.workers;
  }

  double cycles_of(const Command& command) const {
    if (command.kind == Command::Kind::Kernel) return plan_.kernels[command.number].schedule.cycles;
    double cycles = 0;
    for (const Command& inner : command.body) cycles += cycles_of(inner);
    return cycles * static_cast<double>(command.iterations);
  }

  void prepare(Command& command, int threads) {
    Command::Sharing& sharing = command.sharing;
    if (command.kind == Command::Kind::Kernel) {
      const Schedule& schedule = plan_.kernels[command.number].schedule;
      sharing = {.tasks = schedule.tasks, .threads = schedule.threads};
    }
    if (is_shareable(command)) {
      const int64_t wanted =
          sharing.threads > 1 ? target_.chunks_for(cycles_of(command) / sharing.threads) : 1;
      const int64_t each = std::min(std::max(wanted, command.pauses), kMostChunksEach);
      sharing.chunks = std::min(sharing.tasks, sharing.threads * each);
    }
    if (command.segments.empty()) return cut(command.body, command.workers ? 1 : threads);
    const int groups = std::ranges::max(command.segments, {}, &Command::Segment::group).group + 1;
    int64_t begin = 0;
    for (const Command::Segment& segment : command.segments) {
      cut(std::span(command.body).subspan(begin, segment.end - begin),
          std::max(threads / groups, 1));
      begin = segment.end;
    }
  }

  bool cannot_be_undone(const Command& command) const {
    return command.saves.empty() && std::ranges::any_of(plan_.written_by(command), [&](int b) {
             return plan_.buffers[b].kind == Buffer::Kind::Variable;
           });
  }

  size_t section_length(std::span<const Command> commands) const {
    size_t length = 0;
    bool pauses = false;
    for (const Command& command :
         commands.first(std::min<size_t>(commands.size(), kMaxSectionCommands))) {
      // The caller pauses while other threads go on, so it must still be able to stop them.
      if (!is_shareable(command) || (length && !command.fetches.empty()) ||
          (pauses && cannot_be_undone(command)))
        break;
      ++length;
      pauses |= command.pauses > 0;
      if (command.ends_commit || !command.releases.empty()) break;
    }
    return std::max<size_t>(length, 1);
  }

  std::vector<Touch> touches_of(const Command& outer) const {
    std::map<int, bool> writes;
    for_each_command({&outer, 1}, [&](const Command& command) {
      for (int b : command.buffers) writes.try_emplace(b, false);
      for (int b : plan_.written_by(command)) writes[b] = true;
    });
    std::vector<Touch> touches;
    for (const auto& [b, is_written] : writes) {
      const Buffer& buffer = plan_.buffers[b];
      if (outer.workers && buffer.kind == Buffer::Kind::Private) continue;  // each thread's own
      touches.push_back({&buffer, buffer.offset + buffer.bytes(), is_written});
    }
    return touches;
  }

  void find_dependencies(std::span<Command> section) const {
    std::vector<std::vector<Touch>> touches;
    for (Command& command : section) {
      const std::vector<Touch> own = touches_of(command);
      for (size_t earlier = touches.size(); earlier-- > 0;) {
        const uint64_t bit = uint64_t{1} << earlier;
        if (!(command.after & bit) &&
            std::ranges::find_first_of(own, touches[earlier], conflict) != own.end())
          command.after |= bit | section[earlier].after;
      }
      touches.push_back(own);
    }
  }

  /// What each of these threads spends on taking a kernel's tensors from the cores that wrote them.
  /// Equal runs of threads are taken to cut a tensor alike.
  double moving_cycles(const Command& command, Threads to) const {
    double bytes = 0;
    for (int b : command.buffers) {
      const auto writers = writers_.find(b);
      if (writers == writers_.end() || writers->second == to) continue;
      const Threads from = writers->second;
      const double kept = from.first == to.first ? 1.0 / std::max(from.count, to.count) : 0;
      const int64_t cached = std::min(plan_.buffers[b].bytes(), from.count * target_.l2_bytes);
      bytes += (1 - kept) * static_cast<double>(cached);
    }
    const double lines = std::min(bytes, plan_.kernels[command.number].schedule.bytes) / kLineBytes;
    return lines / to.count * Interconnect{}.line_seconds * Interconnect::kCyclesPerSecond;
  }

  /// List scheduling: each command goes where it would start soonest, with its operands at hand.
  void assign_threads(std::span<Command> section, int threads) {
    const double handover = target_.min_shared_cycles / 2;
    std::vector<double> free_at(threads, handover);
    free_at[0] = 0;
    std::vector<double> ends;
    for (Command& command : section) {
      const int count = command.sharing.threads;
      // The cost of a line was fitted on four cores and more.
      const bool weighs_moves = threads > 2 && command.kind == Command::Kind::Kernel;
      double soonest = std::numeric_limits<double>::infinity();
      for (int first = 0; first + count <= threads; first += count) {
        double start = *std::max_element(&free_at[first], &free_at[first] + count);
        for (uint64_t left = command.after; left; left &= left - 1) {
          const int earlier = std::countr_zero(left);
          const Command::Sharing& other = section[earlier].sharing;
          const bool stays = count == 1 && other.threads == 1 && other.first_thread == first;
          start = std::max(start, ends[earlier] + (stays ? 0 : handover));
        }
        if (weighs_moves) start += moving_cycles(command, {first, count});
        // What follows will have to fetch its result from there.
        if (start + (first ? handover : 0) >= soonest) continue;
        soonest = start;
        command.sharing.first_thread = first;
      }
      for (int b : plan_.written_by(command)) writers_[b] = {command.sharing.first_thread, count};
      ends.push_back(soonest + cycles_of(command) / count);
      std::fill_n(&free_at[command.sharing.first_thread], count, ends.back());
    }
  }

  Plan& plan_;
  const Target& target_;
  std::map<int, Threads> writers_;  // the latest, by buffer
};

}  // namespace

void plan_sections(Plan& plan, const Target& target) {
  SectionPlanner planner(plan, target);
  planner.cut(std::span(plan.commands).first(plan.prologue_commands), plan.threads);
  planner.cut(std::span(plan.commands).subspan(plan.prologue_commands), plan.threads);
}

}  // namespace tremula
