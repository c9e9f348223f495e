#include "stablehlo/rounding.h"

#include <algorithm>

namespace tremula::stablehlo {
namespace {

constexpr double kLargestFloat16 = 65504;

bool ends_in_float16(Value node) {
  if (node->is(Fn::Convert) || node->is(Fn::RoundStochastic)) return node->dtype() == DType::F16;
  Value limit =
      node->is(Fn::Min) && is_float(node->dtype()) ? splat_of(node->operands[1]) : nullptr;
  return limit && limit->attrs.scalar.real == kLargestFloat16;
}

}  // namespace

Roundings::Roundings(const Program& program, Tf32 tf32) : tf32_(tf32) {
  std::vector<Value> pending;
  walk(program.main, [&](Value node) {
    if (ends_in_float16(node)) pending.push_back(node->operands[0]);
  });
  // Only a bias, another gradient or the saturation may lie between.
  while (!pending.empty()) {
    Value node = view_source(pending.back());
    pending.pop_back();
    if (node->dtype() != DType::F32 || !within_float16_.insert(node).second) continue;
    if (node->is(Fn::Add) || node->is(Fn::Select) || node->is(Fn::Max))
      pending.insert(pending.end(), node->operands.begin(), node->operands.end());
  }
}

Rounding Roundings::of(const Node& contraction, bool is_convolution) const {
  const auto& factors = contraction.operands;
  const DType dtype = factors[0]->dtype();
  if (is_half(dtype) && factors[1]->dtype() == dtype) {
    // cuDNN gives no float32 result of halves. A sum over micro-batches needs that range.
    const bool fits = dtype == DType::BF16 || within_float16_.contains(&contraction);
    return is_convolution && fits ? Rounding::Result : Rounding::Factors;
  }
  if (contraction.dtype() != DType::F32) return Rounding::None;
  if (is_convolution) return tf32_.convolutions ? Rounding::Factors : Rounding::None;
  // A Fourier transform is a product with a constant, and PyTorch's is never rounded.
  const bool has_constant =
      std::ranges::any_of(factors, [](Value x) { return view_source(x)->op == Op::Constant; });
  return tf32_.products && !has_constant ? Rounding::Factors : Rounding::None;
}

}  // namespace tremula::stablehlo
