// Cuts the forward pass into regions. Only what crosses a cut waits for the backward pass, which
// computes the rest of a region again when it gets there.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_set>
#include <utility>

#include "ir/rewriter.h"
#include "passes/passes.h"

namespace tremula {
namespace {

using Values = std::vector<Value>;

bool is_backward(Value node) { return node->origin && node->origin->backward; }

/// Where the user's checkpoints and stages begin.
Dims marked_cuts(const Values& forward) {
  Dims cuts;
  const Origin* last = forward.front()->origin.get();
  for (int64_t i = 0; i < std::ssize(forward); ++i) {
    const Origin* origin = forward[i]->origin.get();
    if (origin->region != last->region || origin->stage != last->stage) cuts.push_back(i);
    last = origin;
  }
  return cuts;
}

/// About as many bytes in each region as in all cuts together, each cut at the narrowest place
/// near.
Dims automatic_cuts(const Values& forward) {
  std::unordered_map<Value, size_t> position;
  std::unordered_map<Value, size_t> last_use;
  Dims made = {0};
  for (Value node : forward) {
    for (Value operand : node->operands) last_use[view_source(operand)] = made.size() - 1;
    position[node] = made.size() - 1;
    made.push_back(made.back() + (node->op == Op::Contract ? node->type.bytes() : 0));
  }
  Dims crossing(forward.size() + 1);
  for (const auto& [value, last] : last_use) {
    if (!position.contains(value)) continue;
    crossing[position[value] + 1] += value->type.bytes();
    crossing[last + 1] -= value->type.bytes();
  }
  std::partial_sum(crossing.begin(), crossing.end(), crossing.begin());

  const auto contractions = std::ranges::count(forward, Op::Contract, &Node::op);
  const int64_t regions = std::lround(std::sqrt(contractions));
  Dims cuts;
  for (int64_t k = 1; k < regions; ++k) {
    auto near = [&](int64_t halves) {
      return crossing.begin() +
             (std::ranges::lower_bound(made, made.back() * halves / (2 * regions)) - made.begin());
    };
    cuts.push_back(std::min_element(near(2 * k - 1), near(2 * k + 1)) - crossing.begin());
  }
  return cuts;
}

class Recomputer : public Rewriter {
 public:
  Recomputer(const Program& source, bool automatic) : Rewriter(source), automatic_(automatic) {}

 private:
  Values rewrite_block(const Block& block) override {
    const size_t known = regions_.size();
    Values forward;
    for (const auto& node : block.nodes) {
      const bool computes = is_pure(&*node);
      if (computes && node->origin && !node->origin->backward) forward.push_back(node.get());
    }
    const bool marked = std::ranges::any_of(forward, [](Value v) { return v->origin->region > 0; });
    if (marked || (automatic_ && !forward.empty())) {
      note_regions(forward, marked ? marked_cuts(forward) : automatic_cuts(forward));
    }
    // What is computed again inside a loop would be out of reach after it.
    const size_t outer = std::exchange(first_own_region_, known);
    Values results = Rewriter::rewrite_block(block);
    first_own_region_ = outer;
    return results;
  }

  /// The last region is left out, since backward needs it at once.
  void note_regions(const Values& forward, const Dims& cuts) {
    int64_t start = 0;
    for (int64_t cut : cuts) {
      regions_.emplace_back(forward.begin() + start, forward.begin() + cut);
      for (Value node : regions_.back()) region_of_[node] = regions_.size() - 1;
      start = cut;
    }
    for (Value node : forward) {
      for (Value operand : node->operands) {
        const auto source = region_of_.find(view_source(operand));
        const auto user = region_of_.find(node);
        if (source == region_of_.end()) continue;
        if (user == region_of_.end() || user->second != source->second) kept_.insert(source->first);
      }
    }
  }

  Value rewrite(Value node) override {
    if (!is_backward(node) || !has_value(node) || node->op == Op::Result) return clone(node);
    Values operands;
    for (Value operand : node->operands) operands.push_back(again(operand));
    return b_.like(*node, operands, node->shape());
  }

  Value again(Value old) {
    const auto region = region_of_.find(old);
    if (region == region_of_.end() || region->second < first_own_region_ ||
        kept_.contains(view_source(old)))
      return mapped(old);
    for (Value node : std::exchange(regions_[region->second], {})) {
      if (kept_.contains(node) || !map_.contains(node)) continue;
      Values operands;
      for (Value v : node->operands)
        operands.push_back(copies_.contains(v) ? copies_[v] : mapped(v));
      copies_[node] = b_.like(*node, operands, node->shape());
    }
    return copies_.contains(old) ? copies_[old] : mapped(old);
  }

  bool automatic_;
  std::vector<Values> regions_;  // emptied once they are recomputed
  size_t first_own_region_ = 0;  // of the block that is being rewritten
  std::unordered_map<Value, size_t> region_of_;
  std::unordered_set<Value> kept_;
  std::unordered_map<Value, Value> copies_;
};

}  // namespace

std::optional<Program> recompute(const Program& program, bool automatic) {
  bool has_checkpoints = false;
  walk(program.main,
       [&](Value node) { has_checkpoints |= node->origin && node->origin->region > 0; });
  if (!automatic && !has_checkpoints) return std::nullopt;
  return Recomputer(program, automatic).run();
}

}  // namespace tremula
