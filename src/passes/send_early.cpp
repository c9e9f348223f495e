#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "ir/rewriter.h"
#include "passes/passes.h"

namespace tremula {
namespace {

bool is_send(Value node) { return node->op == Op::HostCall && node->attrs.results.empty(); }

/// The send that each node feeds, or null if it has several uses in the end.
std::unordered_map<Value, Value> sole_sends(const Block& block) {
  std::unordered_map<Value, Value> owners;
  for (Value result : block.results) owners[result] = nullptr;
  for (const auto& node : std::views::reverse(block.nodes)) {
    Value owner = is_send(node.get()) ? node.get() : owners[node.get()];
    for (Value operand : node->operands) {
      if (owners.try_emplace(operand, owner).first->second != owner) owners[operand] = nullptr;
    }
  }
  return owners;
}

/// For each send, the position in the block of the last node that it cannot pull along.
std::vector<std::pair<Value, int64_t>> earliest_places(const Block& block) {
  std::vector<std::pair<Value, int64_t>> sends;
  std::unordered_map<Value, int64_t> needs;  // 0 for values of enclosing blocks
  int64_t last_effect = 0;
  auto owners = sole_sends(block);
  for (int64_t at = 0; at < std::ssize(block.nodes); ++at) {
    Value node = block.nodes[at].get();
    const bool stays =
        node->op == Op::Contract ? !owners[node] : !has_value(node) && !is_send(node);
    int64_t need = stays ? at : 0;
    for (Value operand : node->operands) need = std::max(need, needs[operand]);
    needs[node] = need;
    // Writes wait for the end of the block anyway.
    if (has_effect(node) && node->op != Op::Write) last_effect = std::max(last_effect, need);
    if (is_send(node)) sends.emplace_back(node, last_effect);
  }
  return sends;
}

class Hoister : public Rewriter {
 public:
  using Rewriter::Rewriter;

 private:
  std::vector<Value> rewrite_block(const Block& block) override {
    const auto sends = earliest_places(block);
    auto next = sends.begin();
    for (int64_t at = 0; at < std::ssize(block.nodes); ++at) {
      if (!map_.contains(block.nodes[at].get())) visit(block.nodes[at].get());
      for (; next != sends.end() && next->second <= at; ++next) pull(next->first, block);
    }
    return mapped(block.results);
  }

  /// Visits the send and what it still needs, in the order that they had.
  void pull(Value send, const Block& block) {
    std::unordered_set<Value> needed;
    for (std::vector pending = {send}; !pending.empty();) {
      Value node = pending.back();
      pending.pop_back();
      if (!map_.contains(node) && needed.insert(node).second)
        pending.insert(pending.end(), node->operands.begin(), node->operands.end());
    }
    for (const auto& node : block.nodes) {
      if (needed.contains(node.get())) visit(node.get());
    }
  }
};

}  // namespace

std::optional<Program> send_early(const Program& program) {
  bool sends = false;
  walk(program.main, [&](Value node) { sends |= is_send(node); });
  if (!sends) return std::nullopt;
  return Hoister(program).run();
}

}  // namespace tremula
