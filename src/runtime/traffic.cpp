#include "runtime/traffic.h"

#include <algorithm>
#include <ranges>

#include "ir/interpreter.h"

namespace tremula {
namespace {

/// Which cores hold each line. A core keeps a line until it has fetched a cache's worth of others.
class Caches {
 public:
  Caches(int64_t lines, int cores, int64_t cache_bytes)
      : entries_(std::min(lines, kMostEntries)),
        fetched_(cores),
        capacity_(cache_bytes / kLineBytes) {}

  void touch(int64_t line, int core, bool writes, Misses& misses) {
    Entry& entry = entries_[line % kMostEntries];
    const auto tag = static_cast<uint16_t>(line / kMostEntries);
    const uint64_t own = uint64_t{1} << core % 64;
    if (entry.tag != tag || fetched_[entry.core] - entry.fetched >= capacity_) entry.holders = 0;
    // A write must also take the line away from its other readers.
    if (writes ? entry.holders != own : !(entry.holders & own))
      ++(entry.holders ? misses.moved : misses.far);
    fetched_[core] += !(entry.holders & own);
    entry = {writes ? own : entry.holders | own, fetched_[core], static_cast<uint16_t>(core), tag};
  }

 private:
  static constexpr int64_t kMostEntries = 1 << 22;

  struct Entry {
    uint64_t holders = 0;
    uint32_t fetched = 0;  // by the core that touched it last, until then
    uint16_t core = 0;
    uint16_t tag = 0;
  };

  std::vector<Entry> entries_;
  std::vector<uint32_t> fetched_;
  int64_t capacity_;
};

/// Where each buffer starts in one range of addresses, and then where the last ends.
Dims addresses_of(const Plan& plan) {
  Dims starts;
  int64_t end = plan.arena_bytes();
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.kind == Buffer::Kind::Temporary) {
      starts.push_back(buffer.offset);
    } else if (buffer.kind == Buffer::Kind::Private) {
      starts.push_back(plan.shared_bytes + buffer.offset);
    } else {
      starts.push_back(round_up(end, kLineBytes));
      end = starts.back() + buffer.bytes();
    }
  }
  starts.push_back(end);
  return starts;
}

class TrafficTracer {
 public:
  TrafficTracer(const Plan& plan, int64_t cache_bytes, const std::function<void()>& poll)
      : plan_(plan),
        poll_(poll),
        addresses_(addresses_of(plan)),
        caches_(addresses_.back() / kLineBytes + 1, plan.threads, cache_bytes),
        settling_lines_(2 * plan.threads * cache_bytes / kLineBytes),
        counters_(plan.counters) {}

  Traffic run() {
    for (int call = 0; call < 2; ++call) {  // the first only fills the caches
      traffic_.assign(plan_.command_count, {});
      runs_.assign(plan_.command_count, 0);
      trace(std::span(plan_.commands).subspan(plan_.prologue_commands));
    }
    for (size_t id = 0; id < traffic_.size(); ++id) {
      for (Misses& each : traffic_[id]) each = {each.moved / runs_[id], each.far / runs_[id]};
    }
    return std::move(traffic_);
  }

 private:
  /// The first and the last of a run of whole numbers.
  using Interval = std::pair<int64_t, int64_t>;
  struct Step {
    int64_t bytes;
    int64_t count;
  };

  void trace(std::span<const Command> commands) {
    for (const Command& command : commands) {
      if (command.pauses && poll_) poll_();
      if (command.kind == Command::Kind::Routine) {
        trace_routine(command);
      } else if (command.kind == Command::Kind::Kernel || command.workers) {
        trace_shares(command);
      } else if (command.kind == Command::Kind::Loop) {
        // Once the caches have turned over, further iterations are like those before.
        const int64_t settled = touched_ + settling_lines_;
        for (int64_t i = 0; i < command.iterations && (i < 2 || touched_ < settled); ++i) {
          counters_[command.number] = i;
          trace(command.body);
        }
      }
    }
  }

  void trace_routine(const Command& command) {
    const int shares = command.routine.shares;
    traffic_[command.id].resize(shares);
    ++runs_[command.id];
    for (int share = 0; share < shares; ++share) {
      core_ = share % plan_.threads;
      misses_ = &traffic_[command.id][share];
      for (int64_t k = 0; k < std::ssize(command.buffers); ++k) {
        const int64_t bytes = plan_.buffers[command.buffers[k]].bytes();
        touch(command.buffers[k], share_start(bytes, shares, share), ceil_div(bytes, shares), {},
              k >= command.operands);
      }
    }
  }

  void trace_shares(const Command& command) {
    const auto [tasks, chunks, threads, first_thread] = command.sharing;
    traffic_[command.id].resize(chunks);
    ++runs_[command.id];
    for (int64_t chunk = 0, share = 0; chunk < chunks; ++chunk) {
      while (chunk >= share_start(chunks, threads, share + 1)) ++share;
      core_ = first_thread + static_cast<int>(share);
      misses_ = &traffic_[command.id][chunk];
      trace_tasks(command, share_start(tasks, chunks, chunk),
                  share_start(tasks, chunks, chunk + 1));
    }
  }

  void trace_tasks(const Command& command, int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      if (command.kind == Command::Kind::Kernel) trace_block(command, task);
      if (command.kind != Command::Kind::Loop) continue;
      if (command.workers) counters_[command.number + 1] = task;
      const int64_t last = share_start(command.iterations, command.sharing.tasks, task + 1);
      for (int64_t i = share_start(command.iterations, command.sharing.tasks, task); i < last;
           ++i) {
        counters_[command.number] = i;
        for (const Command& inner : command.body) trace_tasks(inner, 0, inner.sharing.tasks);
      }
    }
  }

  void trace_block(const Command& command, int64_t task) {
    const auto& [kernel, schedule] = plan_.kernels[command.number];
    block_.clear();
    for (const Kernel::Axis& axis : kernel.axes) block_.emplace_back(0, axis.extent - 1);
    for (int axis : std::views::reverse(schedule.kept_order)) {
      const int64_t extent = kernel.axes[axis].extent;
      const int64_t blocks = ceil_div(extent, schedule.block[axis]);
      const int64_t first = task % blocks * schedule.block[axis];
      block_[axis] = {first, std::min(first + schedule.block[axis], extent) - 1};
      task /= blocks;
    }
    for (const Expr& expr : kernel.exprs) {
      if (expr.kind == Expr::Kind::Load)
        trace_access(command.buffers[expr.buffer], expr.index, false);
    }
    for (const Store& store : kernel.stores)
      trace_access(command.buffers[store.buffer], store.index, true);
  }

  Interval interval_of(const Index::Atom& atom) const {
    switch (atom.kind) {
      case Index::Atom::Kind::Axis: return block_[atom.id];
      case Index::Atom::Kind::Counter: return {counters_[atom.id], counters_[atom.id]};
      case Index::Atom::Kind::Data: return {0, 0};
      case Index::Atom::Kind::Quotient: break;
    }
    Interval sum{atom.dividend->constant(), atom.dividend->constant()};
    for (const auto& [inner, coefficient] : atom.dividend->terms()) {
      const auto [first, last] = interval_of(inner);
      sum.first += std::min(first * coefficient, last * coefficient);
      sum.second += std::max(first * coefficient, last * coefficient);
    }
    return {sum.first / atom.extent, sum.second / atom.extent};
  }

  void trace_access(int buffer, const Index& index, bool writes) {
    const int64_t element = size_of(plan_.buffers[buffer].type.dtype);
    int64_t start = index.constant() * element;
    std::vector<Step> steps;
    for (const auto& [atom, coefficient] : index.terms()) {
      const auto [first, last] = interval_of(atom);
      start += std::min(first * coefficient, last * coefficient) * element;
      if (last > first) steps.push_back({std::abs(coefficient) * element, last - first + 1});
    }
    std::ranges::sort(steps, {}, &Step::bytes);
    int64_t run = element;
    std::vector<Step> outer;
    for (const Step& step : steps) {
      if (step.bytes < run + kLineBytes && outer.empty()) {
        run += step.bytes * (step.count - 1);
      } else if (!outer.empty() && step.bytes % outer.back().bytes == 0 &&
                 step.bytes <= outer.back().bytes * outer.back().count) {  // as windows overlap
        outer.back().count += step.bytes / outer.back().bytes * (step.count - 1);
      } else {
        outer.push_back(step);
      }
    }
    touch(buffer, start, run, outer, writes);
  }

  /// Touches `run` bytes at each place that the steps reach from `start`.
  void touch(int number, int64_t start, int64_t run, std::span<const Step> steps, bool writes) {
    if (!steps.empty()) {
      for (int64_t i = 0; i < steps.back().count; ++i)
        touch(number, start + i * steps.back().bytes, run, steps.first(steps.size() - 1), writes);
      return;
    }
    const Buffer& buffer = plan_.buffers[number];
    const int64_t copy = buffer.kind == Buffer::Kind::Private ? core_ % plan_.private_copies : 0;
    const int64_t base = addresses_[number] + copy * plan_.worker_bytes;
    const int64_t end = base + std::min(start + run, buffer.bytes());
    for (int64_t line = (base + std::max<int64_t>(start, 0)) / kLineBytes; line * kLineBytes < end;
         ++line, ++touched_)
      caches_.touch(line, core_, writes, *misses_);
  }

  const Plan& plan_;
  const std::function<void()>& poll_;
  Dims addresses_;
  Caches caches_;
  int64_t settling_lines_;
  int64_t touched_ = 0;
  Traffic traffic_;
  std::vector<double> runs_;  // by command

  // Of the chunk that is being traced.
  Dims counters_;
  int core_ = 0;
  Misses* misses_ = nullptr;
  std::vector<Interval> block_;
};

}  // namespace

Traffic trace_traffic(const Plan& plan, int64_t cache_bytes, const std::function<void()>& poll) {
  return TrafficTracer(plan, cache_bytes, poll).run();
}

}  // namespace tremula
