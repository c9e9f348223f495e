// Cuts each list of steps into sections. In one, a step waits only for those that touch its memory,
// and steps that need few threads get different ones, so that they overlap.

#include <algorithm>
#include <bit>
#include <limits>

#include "plan/plan.h"

namespace tremula {
namespace {

constexpr int64_t kMostChunksEach = 4096;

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

  void cut(std::span<Step> steps, int threads) {
    for (Step& step : steps) prepare(step, threads);
    while (!steps.empty()) {
      const std::span<Step> section = steps.first(section_length(steps));
      steps = steps.subspan(section.size());
      if (threads == 1 || !is_shareable(section[0])) continue;
      find_dependencies(section);
      assign_threads(section, threads);
      if (threads_of(section) > 1) {
        section[0].section_steps = static_cast<int>(section.size());
      } else {
        for (Step& step : section) step.after = 0;
      }
    }
  }

 private:
  static bool is_shareable(const Step& step) {
    return step.kind == Step::Kind::Kernel || step.workers;
  }

  double cycles_of(const Step& step) const {
    if (step.kind == Step::Kind::Kernel) return plan_.kernels[step.number].schedule.cycles;
    double cycles = 0;
    for (const Step& inner : step.body) cycles += cycles_of(inner);
    return cycles * static_cast<double>(step.turns);
  }

  void prepare(Step& step, int threads) {
    Step::Sharing& sharing = step.sharing;
    if (step.kind == Step::Kind::Kernel) {
      const Schedule& schedule = plan_.kernels[step.number].schedule;
      sharing = {.tasks = schedule.tasks, .threads = schedule.threads};
    }
    if (is_shareable(step)) {
      const int64_t wanted =
          sharing.threads > 1 ? target_.chunks_for(cycles_of(step) / sharing.threads) : 1;
      const int64_t each = std::min(std::max(wanted, step.pauses), kMostChunksEach);
      sharing.chunks = std::min(sharing.tasks, sharing.threads * each);
    }
    if (step.legs.empty()) return cut(step.body, step.workers ? 1 : threads);
    const int groups = std::ranges::max(step.legs, {}, &Step::Leg::group).group + 1;
    int64_t begin = 0;
    for (const Step::Leg& leg : step.legs) {
      cut(std::span(step.body).subspan(begin, leg.end - begin), std::max(threads / groups, 1));
      begin = leg.end;
    }
  }

  bool cannot_be_undone(const Step& step) const {
    return step.saves.empty() && std::ranges::any_of(plan_.written_by(step), [&](int b) {
             return plan_.buffers[b].kind == Buffer::Kind::Variable;
           });
  }

  size_t section_length(std::span<const Step> steps) const {
    size_t length = 0;
    bool pauses = false;
    for (const Step& step : steps.first(std::min<size_t>(steps.size(), kMaxSectionSteps))) {
      // The caller pauses while other threads go on, so it must still be able to stop them.
      if (!is_shareable(step) || (length && !step.fetches.empty()) ||
          (pauses && cannot_be_undone(step)))
        break;
      ++length;
      pauses |= step.pauses > 0;
      if (step.ends_commit || !step.releases.empty()) break;
    }
    return std::max<size_t>(length, 1);
  }

  std::vector<Touch> touches_of(const Step& outer) const {
    std::map<int, bool> writes;
    for_each_step({&outer, 1}, [&](const Step& step) {
      for (int b : step.buffers) writes.try_emplace(b, false);
      for (int b : plan_.written_by(step)) writes[b] = true;
    });
    std::vector<Touch> touches;
    for (const auto& [b, is_written] : writes) {
      const Buffer& buffer = plan_.buffers[b];
      if (outer.workers && buffer.kind == Buffer::Kind::Private) continue;  // each thread's own
      touches.push_back({&buffer, buffer.offset + buffer.bytes(), is_written});
    }
    return touches;
  }

  void find_dependencies(std::span<Step> section) const {
    std::vector<std::vector<Touch>> touches;
    for (Step& step : section) {
      const std::vector<Touch> own = touches_of(step);
      for (size_t earlier = touches.size(); earlier-- > 0;) {
        const uint64_t bit = uint64_t{1} << earlier;
        if (!(step.after & bit) &&
            std::ranges::find_first_of(own, touches[earlier], conflict) != own.end())
          step.after |= bit | section[earlier].after;
      }
      touches.push_back(own);
    }
  }

  /// List scheduling: each step goes where it would start soonest.
  void assign_threads(std::span<Step> section, int threads) const {
    const double handover = target_.min_shared_cycles / 2;
    std::vector<double> free_at(threads, handover);
    free_at[0] = 0;
    std::vector<double> ends;
    for (Step& step : section) {
      const int count = step.sharing.threads;
      double soonest = std::numeric_limits<double>::infinity();
      for (int first = 0; first + count <= threads; first += count) {
        double start = *std::max_element(&free_at[first], &free_at[first] + count);
        for (uint64_t left = step.after; left; left &= left - 1) {
          const int earlier = std::countr_zero(left);
          const Step::Sharing& other = section[earlier].sharing;
          const bool stays = count == 1 && other.threads == 1 && other.first_thread == first;
          start = std::max(start, ends[earlier] + (stays ? 0 : handover));
        }
        // What follows will have to fetch its result from there.
        if (start + (first ? handover : 0) >= soonest) continue;
        soonest = start;
        step.sharing.first_thread = first;
      }
      ends.push_back(soonest + cycles_of(step) / count);
      std::fill_n(&free_at[step.sharing.first_thread], count, ends.back());
    }
  }

  Plan& plan_;
  const Target& target_;
};

}  // namespace

void plan_sections(Plan& plan, const Target& target) {
  SectionPlanner planner(plan, target);
  planner.cut(std::span(plan.steps).first(plan.prologue_steps), plan.threads);
  planner.cut(std::span(plan.steps).subspan(plan.prologue_steps), plan.threads);
}

}  // namespace tremula
