#include "lower/stored.h"

#include <algorithm>
#include <ranges>

#include "ir/ops.h"

namespace tremula {
namespace {

// Repeating up to this many instructions is cheaper than a trip through memory.
constexpr int kMaxRepeatedCost = 5;
constexpr double kFewUses = 8;
// Bounds a kernel's code. Values with several uses and views slip past it, so the depth of the
// recursion that builds a kernel has its own bound.
constexpr int kMaxInlinedNodes = 120;
constexpr int kMaxDepth = 2 * kMaxInlinedNodes;

/// A reshape that regroups axes can double the length of an index, so few may follow each other.
int depth_of(Value node) {
  auto long_axes = [](Dims shape) { return std::erase(shape, 1), shape; };
  const bool regroups =
      node->op == Op::Reshape && long_axes(node->shape()) != long_axes(node->operands[0]->shape());
  return regroups ? kMaxDepth / 8 : 1;
}

bool can_inline(Value node) {
  return is_view(node) || node->op == Op::Pad || node->op == Op::Gather ||
         (node->op == Op::Elementwise && !node->is(Fn::Copy));
}

bool is_free(Value node) {
  return node->op == Op::Iota || node->op == Op::Counter ||
         (node->op == Op::Constant && !node->attrs.literal);
}

/// Whether it is given in a narrower type, and then perhaps shifted and scaled.
bool is_widened(Value value) {
  Value node = view_source(value);
  if (node->is(Fn::Convert)) {
    Value source = view_source(node->operands[0]);
    const bool is_given =
        source->op == Op::Read || source->op == Op::Input || source->op == Op::Constant;
    return is_given ? size_of(source->dtype()) < size_of(node->dtype()) : is_widened(source);
  }
  return (node->is(Fn::Mul) || node->is(Fn::Sub)) && node->operands[1]->op == Op::Broadcast &&
         is_widened(node->operands[0]);
}

/// A product with few rows waits for memory, so it reads a weight as narrow as it is stored.
bool widens_inside(const Node& contraction, size_t k) {
  double terms = 1;
  for (int64_t extent : label_extents(contraction)) terms *= std::max<int64_t>(extent, 1);
  Value factor = contraction.operands[k];
  return k < 2 && terms <= kFewUses * factor->type.elements() && is_widened(factor);
}

/// A repair seldom reads its factors, so it computes them from whatever is stored for others.
bool is_seldom_read(const Node& user, size_t operand) {
  return user.op == Op::Repair && operand < 2;
}

struct Facts {
  const Block* block = nullptr;
  int uses = 0;
  // Of the expression that computes the value from stored ones:
  int cost = 0;
  int nodes = 0;
  int streams = 0;  // full-size tensors that it reads
  // From its users:
  Value kernel = nullptr;  // the node in whose index space it is evaluated
  int depth = 0;           // below that node
  bool several_kernels = false;
  bool wanted_in_memory = false;

  bool cheap() const { return cost <= kMaxRepeatedCost && streams <= 1; }
};

class Chooser {
 public:
  Chooser(const Program& program, const std::unordered_set<Value>& required) : required_(required) {
    facts_.reserve(program.main.nodes.size());
    count_uses(program.main);
    walk(program.main, [&](Value node) { measure(node); });
    decide(program.main, nullptr);
  }

  ValueSet stored;

 private:
  void count_uses(const Block& block) {
    for (const auto& node : block.nodes) {
      facts_[node.get()].block = &block;
      for (size_t k = 0; k < node->operands.size(); ++k)
        facts_[view_source(node->operands[k])].uses += !is_seldom_read(*node, k);
      if (is_view(node.get())) --facts_[view_source(node.get())].uses;
      if (node->body) count_uses(*node->body);
    }
    for (Value result : block.results) ++facts_[view_source(result)].uses;
  }

  void measure(Value node) {
    Facts& facts = facts_[node];
    if (!can_inline(node)) return;
    facts.nodes = 1;
    facts.cost = node->op == Op::Elementwise ? definition(node->attrs.fn).cost : !is_view(node);
    for (Value operand : node->operands) {
      const Facts& from = facts_[operand];
      if (node->op == Op::Broadcast || is_free(operand)) continue;
      const bool inlined =
          can_inline(operand) && !from.wanted_in_memory && (from.uses <= 1 || from.cheap());
      facts.streams += inlined ? from.streams : 1;
      facts.cost += inlined ? from.cost : 0;
      facts.nodes += inlined ? from.nodes : 0;
    }
    facts.wanted_in_memory =
        (facts.nodes > kMaxInlinedNodes && !is_view(node)) || required_.contains(node);
  }

  static bool needs_memory(const Node& user, size_t operand) {
    switch (user.op) {
      case Op::Contract: return !widens_inside(user, operand);
      case Op::Write: return true;
      case Op::Elementwise: return user.is(Fn::Valid);  // products read the runs
      case Op::Gather: return operand == 0;
      case Op::Broadcast:
      case Op::Window: return user.type.elements() > user.operands[0]->type.elements() * 3 / 2;
      default: return false;
    }
  }

  void use(Value value, const Block& block, Value kernel, bool several, bool in_memory) {
    Facts& facts = facts_[value];
    facts.several_kernels |= several || (facts.kernel && facts.kernel != kernel);
    facts.wanted_in_memory |=
        in_memory || facts.block != &block;  // not once for each iteration of a loop
    facts.kernel = kernel;
  }

  void decide(const Block& block, Value loop) {
    for (size_t i = 0; i < block.results.size(); ++i) {
      const bool carried = loop && i < loop->operands.size();
      use(block.results[i], block, block.results[i], false, carried);
    }
    for (const auto& owned : std::views::reverse(block.nodes)) {
      Value node = owned.get();
      if (node->body) decide(*node->body, node);
      const Facts facts = facts_[node];
      const bool worth_it = is_view(node) || (can_inline(node) && !facts.wanted_in_memory &&
                                              (!facts.several_kernels || facts.cheap()));
      const bool inlined = is_free(node) || (worth_it && facts.depth < kMaxDepth);
      if (!inlined && has_value(node)) stored.insert(node);
      if (inlined && !facts.kernel) continue;  // only repairs read it
      const bool same_indices = inlined && node->op == Op::Elementwise;
      for (size_t k = 0; k < node->operands.size(); ++k) {
        if (is_seldom_read(*node, k)) continue;
        use(node->operands[k], block, same_indices ? facts.kernel : node,
            inlined && facts.several_kernels,
            needs_memory(*node, k) || (is_view(node) && facts.wanted_in_memory));
        int& depth = facts_[node->operands[k]].depth;
        if (inlined) depth = std::max(depth, facts.depth + depth_of(node));
      }
    }
  }

  const std::unordered_set<Value>& required_;
  ValueMap<Facts> facts_;  // `count_uses` adds all nodes, so no entry moves after it
};

}  // namespace

ValueSet choose_stored(const Program& program, const std::unordered_set<Value>& required) {
  return Chooser(program, required).stored;
}

}  // namespace tremula
