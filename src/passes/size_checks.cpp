#include "passes/size_checks.h"

#include <algorithm>
#include <ranges>

#include "ir/value_map.h"

namespace tremula {
namespace {

bool is_scalar_step(Value node) {
  const bool is_light = is_view(node) || node->op == Op::Elementwise;
  return is_light && node->type.elements() == 1;
}

/// The lengths, and what they are picked or computed from, one scalar at a time.
ValueSet behind_lengths(const Block& block) {
  ValueSet found;
  walk(block, [&](Value node) {
    if (node->op != Op::Bound && node->op != Op::Regroup) return;
    for (Value length : node->operands | std::views::drop(1)) found.insert(length);
  });
  for (const auto& node : std::views::reverse(block.nodes)) {
    if (!found.contains(node.get()) || !is_scalar_step(node.get())) continue;
    for (Value operand : node->operands) found.insert(operand);
  }
  return found;
}

}  // namespace

std::vector<Value> size_checks(const Block& block) {
  const ValueSet behind = behind_lengths(block);
  ValueSet known;  // before any work is done
  for (const auto& owned : block.nodes) {
    Value node = owned.get();
    const bool is_given =
        node->op == Op::Constant || (node->op == Op::Input && behind.contains(node));
    const bool follows =
        (is_scalar_step(node) || node->op == Op::Check) &&
        std::ranges::all_of(node->operands, [&](Value x) { return known.contains(x); });
    if (is_given || follows) known.insert(node);
  }
  ValueSet needed;
  std::vector<Value> nodes;
  for (const auto& owned : std::views::reverse(block.nodes)) {
    Value node = owned.get();
    if (!known.contains(node) || (node->op != Op::Check && !needed.contains(node))) continue;
    nodes.push_back(node);
    for (Value operand : node->operands) needed.insert(operand);
  }
  std::ranges::reverse(nodes);
  return nodes;
}

}  // namespace tremula
