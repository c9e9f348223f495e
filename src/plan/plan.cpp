#include "plan/plan.h"

#include <algorithm>

#include "ir/error.h"

namespace tremula {
namespace {

void describe(const std::vector<Step>& steps, const std::string& indent, std::ostream& out) {
  for (const Step& step : steps) {
    out << indent << step.name;
    if (step.kind == Step::Kind::Kernel) out << ": kernel " << step.number;
    if (step.kind == Step::Kind::Loop)
      out << ": " << step.turns << " turns, " << step.workers << " workers";
    for (const Step::Leg& leg : step.legs)
      out << ", leg to " << leg.end << " on group " << leg.group;
    out << ' ' << Dims(step.buffers.begin(), step.buffers.end());
    if (step.section_steps) out << "; starts a section of " << step.section_steps;
    if (step.sharing.first_thread) out << "; from thread " << step.sharing.first_thread;
    if (step.after) out << "; after 0x" << std::hex << step.after << std::dec;
    out << '\n';
    describe(step.body, indent + "  ", out);
  }
}

}  // namespace

int64_t Buffer::bytes() const {
  int64_t last = 0;
  for (int a = 0; a < type.rank(); ++a) last += (type.shape[a] - 1) * strides[a];
  return (last + 1) * size_of(type.dtype);
}

std::span<const Step> Step::steps_of(int leg) const {
  return {body.begin() + (leg ? legs[leg - 1].end : 0), body.begin() + legs[leg].end};
}

void for_each_step(std::span<const Step> steps, const std::function<void(const Step&)>& visit) {
  for (const Step& step : steps) {
    visit(step);
    for_each_step(step.body, visit);
  }
}

int threads_of(std::span<const Step> steps) {
  int threads = 1;
  for_each_step(steps, [&](const Step& step) {
    threads =
        std::max({threads, step.sharing.first_thread + step.sharing.threads, step.routine.shares});
  });
  return threads;
}

std::vector<int32_t> Plan::written_by(const Step& step) const {
  if (step.kind != Step::Kind::Kernel)
    return {step.buffers.begin() + step.operands, step.buffers.end()};
  std::vector<int32_t> written;
  for (const Store& store : kernels[step.number].kernel.stores)
    written.push_back(step.buffers[store.buffer]);
  return written;
}

int64_t Plan::derived_bytes() const {
  int64_t total = 0;
  for (const Buffer& buffer : buffers)
    total += buffer.kind == Buffer::Kind::Derived ? buffer.bytes() : 0;
  return total;
}

std::string Plan::text() const {
  std::ostringstream out;
  if (prologue_steps) out << "The first " << prologue_steps << " steps are the prologue.\n";
  describe(steps, "", out);
  for (size_t k = 0; k < kernels.size(); ++k) {
    out << "\nkernel " << k << ": " << kernels[k].schedule.text() << kernels[k].kernel.text();
  }
  return out.str();
}

}  // namespace tremula
