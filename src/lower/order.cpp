#include <algorithm>
#include <ranges>

#include "lower/units.h"

namespace tremula {
namespace {

constexpr size_t kMostReadersRevisited = 16;  // or the time would grow with their square

bool is_send(const Unit& unit) {
  const Command& command = unit.command;
  return command.kind == Command::Kind::HostCall && command.operands == std::ssize(command.buffers);
}

/// The bytes that running the unit now would free, less those that it would take.
int64_t memory_gain(const UnitGraph& graph, const std::vector<Buffer>& buffers, int unit,
                    const std::vector<bool>& done) {
  int64_t gain = 0;
  for (int buffer : graph.units[unit].reads) {
    if (buffers[buffer].kind != Buffer::Kind::Temporary || !graph.writers.contains(buffer))
      continue;
    // Units run roughly in order, so one that has yet to run is soonest found from the end.
    const bool is_last = std::ranges::all_of(std::views::reverse(graph.readers.at(buffer)),
                                             [&](int u) { return u == unit || done[u]; });
    // A small result is worth its room, if it brings the end of a large operand nearer.
    gain += buffers[buffer].bytes() / (is_last ? 1 : 16);
  }
  for (const Member& member : graph.units[unit].group) {
    const int buffer = member.place.buffer;
    if (buffers[buffer].kind == Buffer::Kind::Temporary && graph.readers.contains(buffer) &&
        graph.writers.contains(buffer)) {
      gain -= buffers[buffer].bytes();
    }
  }
  return gain;
}

}  // namespace

std::vector<Unit> in_order(UnitGraph graph, const std::vector<Buffer>& buffers) {
  std::vector<Unit>& units = graph.units;
  std::vector<int> order;
  std::vector<bool> done(units.size());
  auto first_awaited = [&](int unit) {
    const std::set<int>& before = units[unit].before;
    const auto found = std::ranges::find_if(before, [&](int u) { return !done[u]; });
    return found == before.end() ? -1 : *found;
  };
  // What frees memory goes first: so a weight's gradient follows its layer's backward pass at once.
  // It overtakes no send, since other processes wait for those.
  auto next_send = std::ranges::find_if(units, is_send);
  auto run = [&](int start) {
    for (std::vector pending = {start}; !pending.empty();) {
      const int unit = pending.back();
      pending.pop_back();
      if (done[unit] || first_awaited(unit) >= 0) continue;
      if (unit != start && (units[unit].group.empty() || units.begin() + unit > next_send ||
                            memory_gain(graph, buffers, unit, done) <= 0)) {
        continue;
      }
      done[unit] = true;
      if (units.begin() + unit == next_send)
        next_send = std::find_if(next_send + 1, units.end(), is_send);
      order.push_back(unit);
      pending.insert(pending.end(), units[unit].after.rbegin(), units[unit].after.rend());
      for (int buffer : units[unit].reads) {
        if (graph.readers[buffer].size() <= kMostReadersRevisited)
          pending.insert(pending.end(), graph.readers[buffer].begin(), graph.readers[buffer].end());
      }
    }
  };
  // Otherwise each unit runs as early as the program had it, and pulls forward what it waits for.
  for (int next = 0; next < std::ssize(units); ++next) {
    for (std::vector pending = {next}; !pending.empty();) {
      if (const int awaited = first_awaited(pending.back()); awaited >= 0) {
        pending.push_back(awaited);
        continue;
      }
      run(pending.back());
      pending.pop_back();
    }
  }
  std::vector<Unit> ordered;
  ordered.reserve(order.size());
  for (int unit : order) ordered.push_back(std::move(units[unit]));
  return ordered;
}

}  // namespace tremula
