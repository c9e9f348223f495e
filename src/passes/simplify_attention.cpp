#include <algorithm>
#include <map>
#include <utility>

#include "ir/rewriter.h"
#include "passes/attention.h"
#include "passes/value_ranges.h"

namespace tremula {
namespace {

using Values = std::vector<Value>;

constexpr size_t kMostFactors = 8;

/// Sorted, so that equal products have equal lists.
Values factors_of(Value value) {
  Values factors = {without_reshapes(value)};
  for (size_t i = 0; i < factors.size() && factors.size() < kMostFactors;) {
    Value product = factors[i];
    if (!product->is(Fn::Mul)) {
      ++i;
      continue;
    }
    factors[i] = without_reshapes(product->operands[0]);
    factors.push_back(without_reshapes(product->operands[1]));
  }
  std::ranges::sort(factors);
  return factors;
}

class AttentionSimplifier : public Rewriter {
 public:
  using Rewriter::Rewriter;

 private:
  Values rewrite_block(const Block& block) override {
    auto outer = std::exchange(products_, {});
    Values results = Rewriter::rewrite_block(block);
    products_ = std::move(outer);
    return results;
  }

  Value rewrite(Value node) override {
    if (is_plain_product(node))
      products_[{factors_of(node->operands[0]), as_transposition(node->operands[1])}] = node;
    if (node->is(Fn::And) && node->dtype() == DType::Bool) {
      for (int k = 0; k < 2; ++k) {
        if (ranges_.of(node->operands[k], ValueRanges::whole(node->shape())).is(1))
          return mapped(node->operands[1 - k]);
      }
    }
    Value sum =
        node->op == Op::Reduce && node->attrs.reducer == Reducer::Sum ? from_result(node) : nullptr;
    return sum ? sum : clone(node);
  }

  /// sum(weights * (gradient @ values^T)) is sum(gradient * (weights @ values)), along the last
  /// axis.
  Value from_result(Value sum) {
    Value terms = sum->operands[0];
    if (sum->attrs.axes != Dims{terms->rank() - 1}) return nullptr;
    const Values factors = factors_of(terms);
    for (size_t i = 0; i < factors.size(); ++i) {
      Value product = factors[i];
      if (!is_plain_product(product) || product->shape().back() != terms->shape().back()) continue;
      Values weights = factors;
      weights.erase(weights.begin() + static_cast<int64_t>(i));
      auto values = as_transposition(product->operands[1]);
      std::swap(values.second[1], values.second[2]);
      const auto result = products_.find({weights, values});
      if (result == products_.end() || result->second->type != product->operands[0]->type) continue;
      Value rows =
          b_.reduce(b_.apply(Fn::Mul, {mapped(product->operands[0]), mapped(result->second)}), {2});
      return b_.reshape(rows, sum->shape());
    }
    return nullptr;
  }

  ValueRanges ranges_;
  std::map<std::pair<Values, std::pair<Value, Dims>>, Value>
      products_;  // of this block, by their operands
};

}  // namespace

Program simplify_attention(const Program& program) { return AttentionSimplifier(program).run(); }

}  // namespace tremula
