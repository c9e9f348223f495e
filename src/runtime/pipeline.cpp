#include "runtime/pipeline.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "runtime/pool.h"

namespace tremula {

bool run_pipeline(const Step& loop, const std::function<void(int, int64_t)>& run_leg,
                  const std::function<void()>& poll) {
  std::vector<std::atomic<int64_t>> finished(loop.legs.size());  // turns of each leg
  std::atomic<int64_t> turns = loop.turns;
  std::atomic<int> events = 0;
  std::mutex failing;
  std::exception_ptr failure;

  const auto polling_leg = std::ranges::find(loop.legs, 0, &Step::Leg::group) - loop.legs.begin();
  auto advance = [&](int leg, int64_t turn) {
    try {
      if (leg == polling_leg) poll();
      run_leg(leg, turn);
      finished[leg] = turn + 1;
    } catch (...) {
      const std::lock_guard lock(failing);
      if (turn < turns) failure = std::current_exception();
      turns = std::min(turns.load(), turn);
    }
    ++events;
    events.notify_all();
  };
  auto serve = [&](int group) {
    for (bool unfinished = true; unfinished;) {
      const int seen = events;
      unfinished = false;
      for (int leg = static_cast<int>(loop.legs.size()); leg-- > 0;) {
        const int64_t turn = finished[leg];
        if (loop.legs[leg].group != group || turn >= turns) continue;
        unfinished = true;
        auto is_met = [&](const Step::Wait& wait) { return finished[wait.leg] > turn - wait.lag; };
        if (!std::ranges::all_of(loop.legs[leg].waits, is_met)) continue;
        advance(leg, turn);
        break;
      }
      if (unfinished) wait_for_change(events, seen);
    }
  };
  const int groups = std::ranges::max(loop.legs, {}, &Step::Leg::group).group + 1;
  if (!Pool::instance().try_run(groups, serve)) return false;
  if (failure) std::rethrow_exception(failure);
  return true;
}

}  // namespace tremula
