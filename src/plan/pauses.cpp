// Decides where a running plan looks whether it should stop: often enough for Ctrl-C, rarely enough
// to cost nothing, and never in the middle of a commit that cannot be undone.

#include <algorithm>
#include <cmath>

#include "plan/plan.h"

namespace tremula {
namespace {

// Work is counted in scalar instructions. A pause reads the clock.
constexpr double kWorkWorthAPause = 1e7;
constexpr double kMostWorkUnbroken = 2e8;

// A long block saves the first variables that it overwrites, such as counters and running
// statistics, so that it can still stop after them. That is under 0.2% of its time.
constexpr double kWorkWorthSaving = 4e9;
constexpr int64_t kMostBytesSaved = 1 << 20;

/// For each of its threads.
double work_of(const Plan& plan, const Step& step) {
  double work = 1;
  if (step.kind != Step::Kind::Kernel) {
    for (const Step& inner : step.body) work += work_of(plan, inner) * step.turns;
    return work;
  }
  const auto& [kernel, schedule] = plan.kernels[step.number];
  for (const Expr& expr : kernel.exprs)
    work += expr.kind == Expr::Kind::Apply ? definition(expr.fn).cost : 1;
  for (const Kernel::Axis& axis : kernel.axes) work *= static_cast<double>(axis.extent);
  return work / schedule.threads;
}

std::vector<int32_t> variables_written(const Plan& plan, const Step& step) {
  std::vector<int32_t> written = plan.written_by(step);
  std::erase_if(written, [&](int b) { return plan.buffers[b].kind != Buffer::Kind::Variable; });
  return written;
}

void add_pauses(const Plan& plan, std::vector<Step>& steps) {
  double work_left = 0;
  int64_t commits_left = 0;
  for (const Step& step : steps) {
    work_left += work_of(plan, step);
    commits_left += !variables_written(plan, step).empty();
  }
  int64_t room = kMostBytesSaved;
  bool can_stop = true;
  bool has_changed_bound = false;
  double unbroken = 0;
  for (Step& step : steps) {
    const double work = work_of(plan, step);
    const std::vector<int32_t> written = variables_written(plan, step);
    for (int b : written) room -= plan.buffers[b].bytes();
    if (!written.empty() && (room < 0 || work_left < kWorkWorthSaving)) can_stop = false;
    if (can_stop) step.saves = written;
    if (can_stop && step.kind != Step::Kind::Kernel) {
      step.pauses = step.kind == Step::Kind::Loop || step.kind == Step::Kind::Routine;
      // Inside a parallel loop, most threads cannot ask.
      if (!step.workers && step.legs.empty()) add_pauses(plan, step.body);
    } else if (can_stop && (unbroken += work) >= kWorkWorthAPause) {
      const Schedule& schedule = plan.kernels[step.number].schedule;
      step.pauses = static_cast<int64_t>(std::min<double>(
          std::ceil(work / kMostWorkUnbroken), ceil_div(schedule.tasks, schedule.threads)));
      unbroken = 0;
    }
    step.ends_commit = !written.empty() && --commits_left == 0;
    // A caller whose own tensors have changed needs the results too.
    has_changed_bound |= std::ranges::any_of(
        written, [&](int b) { return plan.variables[plan.buffers[b].number].is_bound; });
    if (step.ends_commit) can_stop = !has_changed_bound;
    work_left -= work;
  }
}

}  // namespace

void plan_pauses(Plan& plan) { add_pauses(plan, plan.steps); }

}  // namespace tremula
