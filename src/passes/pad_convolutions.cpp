// A kernel skips the taps that fall outside its input, but then its register tile cannot span
// several pixels. With few samples or few channels it is faster to pad the input and skip nothing.
// Zero times infinity is NaN, so a `repair` follows.

#include <algorithm>

#include "ir/ops.h"
#include "ir/rewriter.h"
#include "passes/contraction_cost.h"
#include "passes/passes.h"
#include "passes/windows.h"

namespace tremula {
namespace {

class ConvolutionPadder : public Rewriter {
 public:
  ConvolutionPadder(const Program& source, const Target& target)
      : Rewriter(source), costs_(target), copy_cycles_(target.costs.copied_element) {}

 private:
  std::vector<Value> rewrite_block(const Block& block) override {
    auto outer = interiors_;
    std::vector<Value> results = Rewriter::rewrite_block(block);
    interiors_ = std::move(outer);
    return results;
  }

  Value rewrite(Value node) override {
    Value skipping = clone(node);
    if (node->op != Op::Contract || node->operands.size() > 2 || is_transform(*node))
      return skipping;
    std::vector<Subscripts> subscripts = without_lone_windows(*node);
    if (subscripts != node->attrs.subscripts)
      skipping =
          b_.contract(skipping->operands[0], skipping->operands[1], subscripts, node->shape());
    move_windows_to_operands(subscripts);
    Value gathering =
        b_.contract(skipping->operands[0], skipping->operands[1], subscripts, node->shape());
    const Dims extents = label_extents(*gathering);
    std::vector<Value> operands = skipping->operands;
    std::vector<Value> pads;
    double copying = 0;
    for (int t = 0; t < 2; ++t) {
      operands[t] = padded(operands[t], subscripts[t], extents);
      if (operands[t] == skipping->operands[t]) continue;
      if (operands[t]->op == Op::Pad) pads.push_back(operands[t]);
      copying += copy_cycles_ * static_cast<double>(operands[t]->type.elements());
    }
    if (copying == 0) return skipping;
    Value padding = b_.contract(operands[0], operands[1], subscripts, node->shape());
    if (costs_.best_cycles(*padding) + copying >= costs_.best_cycles(*skipping)) return skipping;
    for (Value pad : pads) {
      Value inner = pad->operands[0];
      Dims ends = pad->attrs.offsets;
      std::ranges::transform(ends, inner->shape(), ends.begin(), std::plus<>());
      if (std::ranges::min(pad->attrs.offsets) >= 0 &&
          std::ranges::equal(ends, pad->shape(), std::less_equal<>()))
        interiors_[inner] = b_.slice(pad, pad->attrs.offsets, pad->attrs.steps, inner->shape());
    }
    // A weight's gradient reads the features' where the image's has padded it, so it is stored
    // once.
    Value fast =
        b_.contract(as_stored(operands[0]), as_stored(operands[1]), subscripts, node->shape());
    if (!is_float(node->dtype())) return fast;
    return b_.repair(as_stored(gathering->operands[0]), as_stored(gathering->operands[1]),
                     gathering->attrs.subscripts, fast);
  }

  Value as_stored(Value x) const { return interiors_.contains(x) ? interiors_.at(x) : x; }

  Value padded(Value operand, Subscripts& subscripts, const Dims& extents) {
    Dims offsets(operand->rank());
    Dims shape = operand->shape();
    for (int a = 0; a < operand->rank(); ++a) {
      Subscript& s = subscripts[a];
      if (!s.is_window() || !overhangs(s, extents, shape[a])) continue;
      const int64_t reach = (extents[s.tap] - 1) * s.dilation;
      const int64_t lowest = std::min<int64_t>(reach, 0);
      offsets[a] = s.padding - lowest;
      shape[a] = (extents[s.label] - 1) * s.stride + std::abs(reach) + 1;
      s.padding = lowest;
    }
    return b_.pad(operand, offsets, Dims(operand->rank(), 1), shape);
  }

  std::unordered_map<Value, Value> interiors_;  // the same values, inside their padded copies
  ContractionCosts costs_;
  double copy_cycles_;
};

}  // namespace

std::optional<Program> pad_convolutions(const Program& program, const Target& target) {
  return rewrite_if_needed<ConvolutionPadder>(program, target);
}

}  // namespace tremula
