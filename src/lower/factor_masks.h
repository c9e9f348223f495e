#pragma once

#include "ir/value_map.h"

namespace tremula {

/// Says where one factor of a product is padding.
struct FactorMask {
  int factor = 0;
  std::vector<Value> views;  // that lead from the factor's indices to those of `runs`
  Value runs = nullptr;      // the stored vector behind an Fn::Valid
};

/// None for a node that is no contraction.
std::vector<FactorMask> factor_masks(const Node& node, const ValueSet& stored);

}  // namespace tremula
