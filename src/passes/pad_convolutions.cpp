// A kernel skips the taps that fall outside its input, but then its register tile cannot span
// several pixels. With few samples or few channels it is faster to pad the input and skip nothing.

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
  Value rewrite(Value node) override {
    Value skipping = clone(node);
    if (node->op != Op::Contract || node->operands.size() > 2 || is_transform(*node))
      return skipping;
    std::vector<Subscripts> subscripts = node->attrs.subscripts;
    move_windows_to_operands(subscripts);
    Value gathering =
        b_.contract(skipping->operands[0], skipping->operands[1], subscripts, node->shape());
    const Dims extents = label_extents(*gathering);
    std::vector<Value> operands = skipping->operands;
    double copying = 0;
    for (int t = 0; t < 2; ++t) {
      operands[t] = padded(operands[t], subscripts[t], extents);
      if (operands[t] == skipping->operands[t]) continue;
      copying += copy_cycles_ * static_cast<double>(operands[t]->type.elements());
    }
    if (copying == 0) return skipping;
    Value padding = b_.contract(operands[0], operands[1], subscripts, node->shape());
    return costs_.best_cycles(*padding) + copying < costs_.best_cycles(*skipping) ? padding
                                                                                  : skipping;
  }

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

  ContractionCosts costs_;
  double copy_cycles_;
};

}  // namespace

Program pad_convolutions(const Program& program, const Target& target) {
  return ConvolutionPadder(program, target).run();
}

}  // namespace tremula
