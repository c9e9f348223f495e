#include "lower/in_place.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_map>

#include "ir/remarks.h"

namespace tremula {
namespace {

bool is_state(Value node) { return node->op == Op::Read || node->op == Op::Carry; }

bool may_overwrite(Value node) {
  return changes_part(node) && (changes_part(node->operands[0]) || is_state(node->operands[0]));
}

class BlockAnalysis {
 public:
  BlockAnalysis(const Block& block, const std::map<int64_t, int>& reads, InPlace& found)
      : block_(block), reads_(reads), found_(found) {
    for (const auto& node : block.nodes) {
      needs_[node.get()] = inputs_of(node.get());
      note_uses(node.get());
    }
    for (Value result : block.results) outlives_.insert(view_source(result));
    for (const auto& node : block.nodes) consider(node.get());
    keep_state_safe();
    for (const auto& node : block.nodes) settle(node.get());
  }

 private:
  void note_uses(Value node) {
    if (node->op == Op::Write) {
      outlives_.insert(view_source(node->operands[0]));
      written_[node->attrs.id] = node->operands[0];
    } else if (!is_view(node)) {
      for (Value input : needs_.at(node)) users_[view_source(input)].push_back(node);
    }
  }

  void consider(Value node) {
    if (!may_overwrite(node) || !needs_.contains(node->operands[0])) return;
    Value old = node->operands[0];
    const std::vector<Value>& users = users_.at(old);
    if (outlives_.contains(old) || users.back() != node || std::ranges::count(users, node) > 1)
      return remark(node, "not in place: its operand is needed afterwards");
    next_[old] = node;
    needs_.at(node).insert(needs_.at(node).end(), users.begin(), users.end() - 1);
  }

  bool is_committed(Value state) {
    Value end = state;
    while (next_.contains(end)) end = next_.at(end);
    const int64_t id = state->attrs.id;
    return state->op == Op::Carry ? block_.results[id] == end
                                  : written_[id] == end && reads_.at(id) == 1;
  }

  void keep_state_safe() {
    std::unordered_set<Value> before_effects;
    for (const auto& owned : std::views::reverse(block_.nodes)) {
      Value node = owned.get();
      if (before_effects.contains(node) || (has_effect(node) && node->op != Op::Write))
        before_effects.insert(needs_.at(node).begin(), needs_.at(node).end());
      if (!is_state(node) || !next_.contains(node)) continue;
      const bool is_needed_early = before_effects.contains(next_.at(node));
      if (is_needed_early) remark(next_.at(node), "not in place: something that can fail needs it");
      if (is_needed_early || !is_committed(node)) next_.erase(node);
    }
  }

  void settle(Value node) {
    const auto link = changes_part(node) ? next_.find(node->operands[0]) : next_.end();
    Value old = link != next_.end() && link->second == node ? link->first : nullptr;
    if (old) {
      found_.overwrites.insert(node);
      found_.early_readers.insert(users_.at(old).begin(), users_.at(old).end() - 1);
    }
    auto is_late = [&](Value needed) {
      return needs_.contains(needed) && found_.late.contains(needed);
    };
    if ((old && is_state(old)) || std::ranges::any_of(needs_.at(node), is_late))
      found_.late.insert(node);
  }

  const Block& block_;
  const std::map<int64_t, int>& reads_;  // how many nodes read each variable
  InPlace& found_;
  std::unordered_map<Value, std::vector<Value>> needs_;  // for each node of the block
  std::unordered_map<Value, std::vector<Value>> users_;  // in order, and through views
  std::unordered_set<Value> outlives_;                   // needed at the end of the block
  std::map<int64_t, Value> written_;
  std::unordered_map<Value, Value> next_;  // what overwrites it
};

void analyse_nest(const Block& block, const std::map<int64_t, int>& reads, InPlace& found) {
  if (std::ranges::any_of(block.nodes, [](auto& node) { return may_overwrite(node.get()); }))
    const BlockAnalysis analysis(block, reads, found);
  for (const auto& node : block.nodes) {
    // The stages of a pipeline have their own order.
    if (node->body && !node->attrs.in_flight) analyse_nest(*node->body, reads, found);
  }
}

}  // namespace

InPlace::InPlace(const Program& program) {
  std::map<int64_t, int> reads;
  walk(program.main, [&](Value node) {
    if (node->op == Op::Read) ++reads[node->attrs.id];
  });
  analyse_nest(program.main, reads, *this);
}

}  // namespace tremula
