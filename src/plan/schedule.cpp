#include "plan/schedule.h"

#include "ir/error.h"
#include "plan/accesses.h"

namespace tremula {

Schedule choose_schedule(const Kernel& kernel, const Target& target) {
  const Accesses accesses(kernel);
  std::optional<Schedule> contraction = schedule_contraction(accesses, target);
  Schedule schedule = contraction ? *contraction : schedule_loops(accesses, target);
  for (int axis : schedule.kept_order)
    schedule.tasks *= ceil_div(kernel.axes[axis].extent, schedule.block[axis]);
  schedule.shared = schedule.shared && schedule.tasks > 1;
  return schedule;
}

std::string Schedule::text() const {
  return cat("lanes ", reducing.count, " on ", reducing.axis, " then ", storing.count, " on ",
             storing.axis, ", tile ", tile, ", block ", block, ", order ",
             Dims(kept_order.begin(), kept_order.end()),
             Dims(reduced_order.begin(), reduced_order.end()), ", ", transposed_loads.size(),
             " transposed, ", tasks, shared ? " shared tasks\n" : " tasks\n");
}

}  // namespace tremula
