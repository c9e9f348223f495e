// A kernel skips the taps that fall outside its input, but then its register tile cannot span
// several pixels. With few samples or few channels it is faster to pad the input and skip nothing.

#include <algorithm>

#include "ir/ops.h"
#include "ir/rewriter.h"
#include "passes/contraction_cost.h"
#include "passes/passes.h"

namespace tremula {
namespace {

/// Turns each unstrided window of the result into one of an operand: `dx[p + t] += dy[p] * w[t]`
/// is `dx[i] += dy[i - t] * w[t]`.
void move_windows_to_operands(std::vector<Subscripts>& subscripts) {
  for (Subscript& window : subscripts[2]) {
    if (!window.is_window() || window.stride != 1) continue;
    const Subscript position{window.label};
    const Subscript tap{window.tap};
    for (int t = 0; t < 2; ++t) {
      auto found = std::ranges::find(subscripts[t], position);
      auto has = [&](int tensor, const Subscript& s) {
        return std::ranges::count(subscripts[tensor], s) > 0;
      };
      if (found == subscripts[t].end() || has(t, tap) || has(1 - t, position)) continue;
      *found = {window.label, window.tap, 1, -window.dilation, -window.padding};
      window = position;
      break;
    }
  }
}

class ConvolutionPadder : public Rewriter {
 public:
  ConvolutionPadder(const Program& source, const Target& target)
      : Rewriter(source), costs_(target) {}

 private:
  Value rewrite(Value node) override {
    Value skipping = clone(node);
    if (node->op != Op::Contract) return skipping;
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
      copying += ContractionCosts::kCopyCycles * static_cast<double>(operands[t]->type.elements());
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
};

}  // namespace

Program pad_convolutions(const Program& program, const Target& target) {
  return ConvolutionPadder(program, target).run();
}

}  // namespace tremula
