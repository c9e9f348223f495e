// Proves that no two buffers share memory while both are needed. It uses nothing of the planner's
// but the offsets: a buffer belongs to the innermost list of steps that holds all its uses, and is
// needed from the first of those steps that uses it to the last.

#include <algorithm>
#include <map>

#include "ir/error.h"
#include "plan/plan.h"

namespace tremula {
namespace {

class MemoryCheck {
 public:
  explicit MemoryCheck(const Plan& plan) : plan_(plan), uses_(count_uses(plan.steps)) {
    check(one_by_one(plan.steps), false);
  }

 private:
  using Kind = Buffer::Kind;
  using Moment = std::span<const Step>;  // steps that may run at the same time

  static std::map<int, int> count_uses(std::span<const Step> steps) {
    std::map<int, int> uses;
    for_each_step(steps, [&](const Step& step) {
      for (int buffer : step.buffers) ++uses[buffer];
    });
    return uses;
  }

  static std::vector<Moment> one_by_one(std::span<const Step> steps) {
    std::vector<Moment> moments;
    for (const Step& step : steps) moments.emplace_back(&step, 1);
    return moments;
  }

  static std::vector<Moment> moments_of(const Step& loop) {
    if (loop.legs.empty()) return one_by_one(loop.body);
    std::vector<Moment> moments;
    for (int first = 0, last = 0; first < std::ssize(loop.legs); first = ++last) {
      while (last + 1 < std::ssize(loop.legs) && loop.legs[last + 1].starts_with <= last) ++last;
      const Moment all(loop.steps_of(first).begin(), loop.steps_of(last).end());
      std::ranges::copy(first == last ? one_by_one(all) : std::vector{all},
                        std::back_inserter(moments));
    }
    return moments;
  }

  /// `in_parallel` says that several turns may be at these moments at once.
  void check(const std::vector<Moment>& moments, bool in_parallel) {
    for (Moment moment : moments) {
      const Step& step = moment.front();
      const bool is_loop = moment.size() == 1 && step.kind == Step::Kind::Loop;
      const std::map<int, int> used = count_uses(moment);
      std::vector<int> ending;
      for (const auto& [buffer, count] : used) {
        if (is_loop && count == uses_.at(buffer)) continue;  // belongs further in
        if (!seen_.contains(buffer)) occupy(buffer, &moments, in_parallel);
        Seen& seen = seen_.at(buffer);
        if (seen.owner == &moments && (seen.uses += count) == uses_.at(buffer))
          ending.push_back(buffer);
      }
      if (is_loop) {
        const bool overlaps_turns = step.workers > 1 || (step.in_flight > 1 && !step.legs.empty());
        check(moments_of(step), in_parallel || overlaps_turns);
      }
      for (int buffer : ending)
        taken_.erase({plan_.buffers[buffer].kind, plan_.buffers[buffer].offset});
    }
  }

  void occupy(int number, const void* owner, bool in_parallel) {
    seen_[number] = {owner};
    const Buffer& buffer = plan_.buffers[number];
    if (!buffer.is_in_an_arena()) return;
    const int64_t end = buffer.offset + buffer.bytes();
    const int64_t room = buffer.kind == Kind::Temporary ? plan_.shared_bytes
                         : buffer.kind == Kind::Private ? plan_.worker_bytes
                                                        : plan_.streamed_bytes;
    require(buffer.offset >= 0 && end <= room, "buffer ", number, " lies outside its arena");
    require(!in_parallel || buffer.kind == Kind::Private, "parallel turns share buffer ", number);
    if (auto before = taken_.lower_bound({buffer.kind, end}); before != taken_.begin()) {
      const Buffer& other = plan_.buffers[(--before)->second];
      require(other.kind != buffer.kind || other.offset + other.bytes() <= buffer.offset,
              "buffers ", before->second, " and ", number, " overlap while both are needed");
    }
    taken_[{buffer.kind, buffer.offset}] = number;
  }

  struct Seen {
    const void* owner;  // the list of moments
    int uses = 0;
  };

  const Plan& plan_;
  const std::map<int, int> uses_;
  std::map<int, Seen> seen_;
  std::map<std::pair<Kind, int64_t>, int> taken_;  // by arena and offset
};

}  // namespace

void check_memory(const Plan& plan) { const MemoryCheck check(plan); }

}  // namespace tremula
