// Works out what each leg of a staged loop has to wait for.

#include <algorithm>
#include <map>
#include <set>

#include "plan/plan.h"

namespace tremula {
namespace {

void link(const Plan& plan, Step& loop) {
  std::map<int, std::pair<int, int>> spans;  // the first and last leg that use a buffer
  std::set<int> written;
  bool calls_host = false;
  for (int number = 0; number < std::ssize(loop.legs); ++number) {
    Step::Leg& leg = loop.legs[number];
    for_each_step(loop.steps_of(number), [&](const Step& step) {
      calls_host |= step.kind == Step::Kind::HostCall;
      for (int buffer : plan.written_by(step)) written.insert(buffer);
      for (int buffer : step.buffers)
        spans.try_emplace(buffer, number, 0).first->second.second = number;
    });
    // Its turn's earlier legs; and the whole of the last turn that had the same private memory.
    for (int other = 0; other < std::ssize(loop.legs); ++other) {
      leg.waits.push_back({other, other < leg.starts_with ? 0 : loop.in_flight});
    }
  }
  for (int buffer : written) {
    const auto [first, last] = spans.at(buffer);
    if (plan.buffers[buffer].kind != Buffer::Kind::Private)
      loop.legs[first].waits.push_back({last, 1});
  }
  // Python expects its calls in order, on the calling thread.
  if (calls_host) loop.legs.clear();
}

void link_all(const Plan& plan, std::vector<Step>& steps) {
  for (Step& step : steps) {
    if (!step.legs.empty()) link(plan, step);
    link_all(plan, step.body);
  }
}

}  // namespace

void link_legs(Plan& plan) { link_all(plan, plan.steps); }

}  // namespace tremula
