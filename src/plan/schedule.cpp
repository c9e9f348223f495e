#include "plan/schedule.h"

#include "ir/error.h"
#include "plan/accesses.h"

namespace tremula {

Schedule choose_schedule(const Kernel& kernel, const Target& target) {
  const Accesses accesses(kernel);
  std::optional<Schedule> contraction = schedule_contraction(accesses, target);
  Schedule schedule = contraction ? *contraction : schedule_loops(accesses, target);
  require(!has(kernel.with_role(Kernel::Role::Ordered), schedule.storing.axis),
          "lanes would store to the same element");
  for (int axis : schedule.kept_order)
    schedule.tasks *= ceil_div(kernel.axes[axis].extent, schedule.block[axis]);
  schedule.threads = static_cast<int>(std::min<int64_t>(schedule.threads, schedule.tasks));
  schedule.bytes = accesses.least_traffic();
  return schedule;
}

std::string Schedule::text() const {
  return cat("lanes ", reducing.count, " on ", reducing.axis, " then ", storing.count, " on ",
             storing.axis, ", tile ", tile, ", block ", block, ", order ",
             Dims(kept_order.begin(), kept_order.end()),
             Dims(reduced_order.begin(), reduced_order.end()), ", ", transposed_loads.size(),
             " transposed, ", tasks, " tasks on ", threads, '\n');
}

}  // namespace tremula
