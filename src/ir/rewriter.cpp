#include "ir/rewriter.h"

#include <algorithm>
#include <ranges>

namespace tremula {
namespace {

void sweep(Block& block, ValueSet& used) {
  for (Value result : block.results) used.insert(result);
  for (auto& node : std::views::reverse(block.nodes)) {
    if (!used.contains(node.get()) && !has_effect(node.get())) {
      node.reset();
      continue;
    }
    for (Value operand : node->operands) used.insert(operand);
    if (node->body) sweep(*node->body, used);
  }
  std::erase(block.nodes, nullptr);
}

}  // namespace

void remove_dead_nodes(Program& program) {
  ValueSet used(program.main.nodes.size());
  sweep(program.main, used);
}

Program Rewriter::run() {
  map_.reserve(source_.main.nodes.size());
  result_.main.results = rewrite_block(source_.main);
  remove_dead_nodes(result_);
  return std::move(result_);
}

bool Rewriter::would_change() {
  is_probing_ = true;
  probe(source_.main);
  return has_changed_;
}

void Rewriter::probe(const Block& block) {
  for (const auto& node : block.nodes) {
    if (has_changed_) return;
    if (rewrite(node.get()) != node.get()) has_changed_ = true;
  }
}

std::vector<Value> Rewriter::rewrite_block(const Block& block) {
  for (const auto& node : block.nodes) visit(node.get());
  return mapped(block.results);
}

void Rewriter::visit(Value node) {
  b_.origin = node->origin;
  Value replacement = rewrite(node);
  map_[node] = replacement;
}

Value Rewriter::clone(Value node) {
  if (is_probing_) {
    if (node->body) probe(*node->body);
    return node;
  }
  if (node->op == Op::Result) return results_.at(node->operands[0])[node->attrs.id];
  if (node->op != Op::Loop && node->op != Op::HostCall) {
    return b_.like(*node, mapped(node->operands), node->shape());
  }
  auto body = node->body ? b_.nested([&] { return rewrite_block(*node->body); }) : nullptr;
  b_.origin = node->origin;
  results_[node] =
      b_.add_with_results(node->op, mapped(node->operands), node->attrs, std::move(body));
  return nullptr;
}

std::vector<Value> Rewriter::mapped(const std::vector<Value>& old) const {
  std::vector<Value> values(old.size());
  std::ranges::transform(old, values.begin(), [&](Value value) { return mapped(value); });
  return values;
}

}  // namespace tremula
