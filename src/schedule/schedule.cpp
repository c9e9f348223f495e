#include "schedule/schedule.h"

#include <algorithm>

#include "ir/error.h"
#include "schedule/accesses.h"
#include "schedule/packing.h"

namespace tremula {
namespace {

void for_each_decision(auto& s, const auto& visit) {
  visit("tile", s.tile);
  visit("block", s.block);
  visit("threads", s.threads);
  visit("reducing", s.reducing);
  visit("storing", s.storing);
  visit("kept_order", s.kept_order);
  visit("reduced_order", s.reduced_order);
  visit("storing_order", s.storing_order);
  visit("stores_by_block", s.stores_by_block);
  visit("strip_axes", s.strip_axes);
  visit("prefetched", s.prefetched);
  visit("fetched_ahead", s.fetched_ahead);
  visit("lookaheads", s.lookaheads);
  visit("packs", s.packs);
  visit("dot", s.dot);
  visit("unrolled", s.unrolled);
  visit("unroll", s.unroll);
  visit("transposed_axis", s.transposed_axis);
  visit("transposed_loads", s.transposed_loads);
}

void for_each_number(auto& field, const auto& visit) {
  if constexpr (requires { field.minor_axis; }) {
    visit(field.expr), visit(field.minor_axis), visit(field.lanes), visit(field.once);
  } else if constexpr (requires { field.elements; }) {
    visit(field.load), visit(field.elements);
  } else if constexpr (requires { field.row_axis; }) {
    visit(field.instruction), visit(field.row_axis);
  } else if constexpr (requires { field.count; }) {
    visit(field.axis), visit(field.count);
  } else if constexpr (requires { field.size(); }) {
    for (auto& element : field) for_each_number(element, visit);
  } else {
    visit(field);
  }
}

void count_tasks(Schedule& schedule, const Accesses& accesses) {
  for (int axis : schedule.kept_order)
    schedule.tasks *= ceil_div(accesses.kernel.axes[axis].extent, schedule.block[axis]);
  schedule.threads = static_cast<int>(std::min<int64_t>(schedule.threads, schedule.tasks));
  schedule.bytes = accesses.least_traffic();
}

/// A forced schedule may change sizes, orders and packs. The rest must be as it was chosen.
bool is_variant(const Schedule& s, const Schedule& chosen, const Accesses& accesses) {
  const Kernel& kernel = accesses.kernel;
  Schedule rest = chosen;
  rest.threads = s.threads;
  const bool is_product = chosen.stores_by_block;
  if (is_product) {
    if (s.tile.size() != chosen.tile.size() || s.block.size() != chosen.block.size() ||
        !std::ranges::is_permutation(s.kept_order, chosen.kept_order) ||
        !std::ranges::all_of(s.packs, [&](auto& pack) { return is_valid(pack, s, kernel); }))
      return false;
    for (int a = 0; a < kernel.rank(); ++a) {
      const bool is_reduced = kernel.axes[a].kind == Kernel::AxisKind::Reduced;
      const int64_t step = a == s.reducing.axis ? s.reducing.count : 1;
      if (s.tile[a] < 1 || s.tile[a] % step || s.block[a] < 1 || s.block[a] % s.tile[a] ||
          s.block[a] > round_up(kernel.axes[a].extent, s.tile[a]) || s.tile[a] > 32 * step)
        return false;
      if (!is_reduced && !has(accesses.guarded, a) && !chosen.has_dot()) rest.tile[a] = s.tile[a];
      if (!is_reduced || a == chosen.reduced_order[0]) rest.block[a] = s.block[a];
    }
    if (!chosen.strip_axes) rest.kept_order = s.kept_order;
    if (chosen.strip_axes && s.unroll >= 1 && s.unroll <= 8 && divides_sum(s.unroll, s, kernel))
      rest.unroll = s.unroll;
    if (!chosen.has_dot()) rest.packs = s.packs;
    if (s.lookaheads.empty()) rest.lookaheads.clear();
    std::erase_if(rest.fetched_ahead,
                  [&](int load) { return !std::ranges::count(s.fetched_ahead, load); });
    if (s.prefetched.empty()) rest.prefetched.clear();
  }
  return rest.text() == s.text() && (!is_product || scratch_bytes(s, kernel) <= kScratchBytes);
}

}  // namespace

Schedule choose_schedule(const Kernel& kernel, const Target& target) {
  const Accesses accesses(kernel, target.costs);
  std::optional<Schedule> contraction = schedule_contraction(accesses, target);
  Schedule schedule = contraction ? *contraction : schedule_loops(accesses, target);
  require(!has(kernel.with_role(Kernel::AxisKind::Ordered), schedule.storing.axis),
          "lanes would store to the same element");
  count_tasks(schedule, accesses);
  return schedule;
}

std::vector<int> Schedule::cut_axes(const Kernel& kernel) const {
  std::vector<int> axes = reduced_order;
  std::erase_if(axes, [&](int axis) { return block[axis] >= kernel.axes[axis].extent; });
  return axes;
}

Dims Schedule::stored() const {
  Dims sizes = stores_by_block ? block : tile;
  for (int axis : std::span(kept_order).first(strip_axes)) sizes[axis] = tile[axis];
  return sizes;
}

std::string Schedule::text() const {
  std::ostringstream out;
  for_each_decision(*this, [&](const char* name, const auto& field) {
    out << (out.tellp() ? " " : "") << name << " (";
    for_each_number(field, [&](auto number) { out << ' ' << number; });
    out << " )";
  });
  return out.str() + '\n';
}

Schedule parse_schedule(const std::string& text, const Kernel& kernel, const Target& target) {
  std::istringstream in(text);
  auto expect = [&](std::string_view wanted) {
    if (std::string word; in >> word && word != wanted) in.setstate(std::ios::failbit);
  };
  auto read = [&](auto& number) { in >> number; };
  Schedule schedule;
  for_each_decision(schedule, [&](const char* name, auto& field) {
    expect(name);
    expect("(");
    if constexpr (requires { field.size(); }) {
      while (in >> std::ws && in.peek() != ')') for_each_number(field.emplace_back(), read);
    } else {
      for_each_number(field, read);
    }
    expect(")");
  });
  const Accesses accesses(kernel, target.costs);
  const Schedule chosen = choose_schedule(kernel, target);
  if (!in || schedule.threads < 1 || schedule.threads > target.threads ||
      !is_variant(schedule, chosen, accesses)) {
    throw UserError(cat("This schedule cannot be forced on its kernel:\n", text,
                        "\nStart from this one, and change its threads or, for a product, its "
                        "sizes, kept_order or packs:\n",
                        chosen.text()));
  }
  schedule.cycles = chosen.cycles;
  count_tasks(schedule, accesses);
  return schedule;
}

}  // namespace tremula
