#include "lower/units.h"

namespace tremula {

int UnitGraph::add(Unit unit) {
  unit.number = static_cast<int>(units.size());
  return units.emplace_back(std::move(unit)).number;
}

std::set<int> UnitGraph::writers_of(const std::set<int>& buffers) const {
  std::set<int> all;
  for (int buffer : buffers) {
    if (auto found = writers.find(buffer); found != writers.end())
      all.insert(found->second.begin(), found->second.end());
  }
  return all;
}

bool UnitGraph::reaches(int from, const std::set<int>& targets) const {
  if (targets.size() == targets.count(from)) return false;
  std::vector<bool> seen(units.size());
  for (std::vector pending = {from}; !pending.empty();) {
    const int unit = pending.back();
    pending.pop_back();
    for (int next : units[unit].after) {
      if (targets.contains(next)) return true;
      if (!seen[next]) pending.push_back(next);
      seen[next] = true;
    }
  }
  return false;
}

void UnitGraph::order(int first, int second) {
  if (first == second) return;
  units[first].after.insert(second);
  units[second].before.insert(first);
}

}  // namespace tremula
