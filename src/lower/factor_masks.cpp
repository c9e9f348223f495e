#include "lower/factor_masks.h"

namespace tremula {
namespace {

// A mask only saves time, so a search that gets long may give up.
constexpr size_t kMostMaskViews = 24;
constexpr int kMostConjunctions = 4;

/// Skips views, which it notes, and copies.
Value behind_views(Value node, std::vector<Value>& views) {
  for (size_t steps = 0; steps < kMostMaskViews; ++steps) {
    const bool widens = node->is(Fn::Convert) && is_float(node->dtype());
    if (!is_view(node) && !node->is(Fn::Copy) && !widens) break;
    if (is_view(node)) views.push_back(node);
    node = node->operands[0];
  }
  return node;
}

void add_conditions(Value condition, FactorMask mask, const ValueSet& stored, int depth,
                    std::vector<FactorMask>& masks) {
  condition = behind_views(condition, mask.views);
  if (condition->is(Fn::And) && depth < kMostConjunctions) {
    for (Value operand : condition->operands)
      add_conditions(operand, mask, stored, depth + 1, masks);
  } else if (condition->is(Fn::Valid)) {
    mask.runs = behind_views(condition->operands[0], mask.views);
    // Folding may have added an axis, and only in a vector does a run lie along the memory.
    if (mask.runs->op == Op::Elementwise && mask.runs->rank() == 1 && stored.contains(mask.runs))
      masks.push_back(std::move(mask));
  }
}

}  // namespace

std::vector<FactorMask> factor_masks(const Node& node, const ValueSet& stored) {
  std::vector<FactorMask> masks;
  if (node.op != Op::Contract || node.operands.size() > 2) return masks;
  for (int k = 0; k < 2; ++k) {
    FactorMask mask{k};
    Value factor = behind_views(node.operands[k], mask.views);
    if (factor->is(Fn::Select) && is_splat(factor->operands[2], 0))
      add_conditions(factor->operands[0], std::move(mask), stored, 0, masks);
  }
  return masks;
}

}  // namespace tremula
