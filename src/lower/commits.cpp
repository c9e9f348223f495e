#include "lower/commits.h"

#include <algorithm>

#include "ir/remarks.h"

namespace tremula {

bool Commits::reads_only_own_element(const Unit& unit, const Member& member) {
  if (!unit.reads.contains(member.place.buffer)) return true;
  const auto [entry, is_new] = kernels_.try_emplace(unit.number);
  if (is_new) entry->second = build_kernel(unit.group, storage_, [](int) { return true; });
  const Kernel& kernel = entry->second;
  const Index address = member.place.address(member.index);
  auto reads_buffer = [&](const Expr& expr) {
    return expr.kind == Expr::Kind::Load && expr.buffer == member.place.buffer;
  };
  return std::ranges::all_of(kernel.exprs, [&](const Expr& expr) {
    if (expr.repair) return std::ranges::none_of(expr.repair->exprs, reads_buffer);
    return !reads_buffer(expr) || expr.index == address;
  });
}

void Commits::add(Member member, const std::function<Place()>& spare, bool after_effects) {
  const Op source = view_source(member.value)->op;
  if (source == Op::Read || source == Op::Carry) {  // which may itself be overwritten
    member.source = spare();
    fusion_.add({.value = member.value, .place = *member.source});
  }
  pending_.emplace_back(std::move(member), after_effects);
}

void Commits::place() {
  UnitGraph& graph = fusion_.graph;
  for (auto& [member, after_effects] : pending_) {
    const Fusion::Leaves leaves = fusion_.leaves_of(member);
    std::set<int> blockers;
    if (graph.readers.contains(member.place.buffer))
      blockers = graph.readers.at(member.place.buffer);
    if (after_effects && graph.last_effect >= 0) blockers.insert(graph.last_effect);
    std::optional<int> unit =
        member.source ? std::nullopt : fusion_.producer_to_join(member, leaves);
    if (unit && !graph.reaches(*unit, blockers) &&
        reads_only_own_element(graph.units[*unit], member)) {
      // Only a copy of a stored value is sure to add no load to the kernel.
      if (!storage_.stored.contains(view_source(member.value))) kernels_.erase(*unit);
      fusion_.join(*unit, member, leaves);
    } else {
      if (unit)
        remark(member.value,
               "not fused with its commit: others still read the old value, or can fail");
      unit = fusion_.open_unit(member, leaves);
    }
    for (int blocker : blockers) graph.order(blocker, *unit);
  }
}

}  // namespace tremula
