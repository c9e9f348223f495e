// In a transposed convolution with stride s, as in a strided one's gradient, each result gets only
// every s-th tap, so neighbours cannot share a register tile. The results that are s apart can:
// each such phase is a plain convolution with a part of the filter.

#include <algorithm>

#include "ir/ops.h"
#include "ir/rewriter.h"
#include "passes/contraction_cost.h"
#include "passes/passes.h"

namespace tremula {
namespace {

constexpr int64_t kMostPhases = 16;  // each has its own kernels
constexpr double kLeastGain = 1.05;  // the estimate is kind to a tile that shares no weights

bool is_strided(const Subscript& s) { return s.is_window() && s.stride > 1; }

class StrideSplitter : public Rewriter {
 public:
  StrideSplitter(const Program& source, const Target& target)
      : Rewriter(source), target_(target), costs_(target) {}

 private:
  Value rewrite(Value node) override {
    if (node->op != Op::Contract || node->operands.size() > 2 || !is_worth_splitting(*node))
      return clone(node);
    return split(mapped(node->operands), node->attrs.subscripts, node->shape());
  }

  /// The operand that has the window's taps, and their axis; or -1.
  static std::pair<int, int> filter_of(const std::vector<Subscripts>& subscripts,
                                       const Subscript& window) {
    std::pair found(-1, -1);
    int uses = 0;
    for (int t = 0; t < 2; ++t) {
      for (int a = 0; a < std::ssize(subscripts[t]); ++a) {
        const Subscript& s = subscripts[t][a];
        uses += s.label == window.tap || s.tap == window.tap;
        if (s == Subscript{window.tap}) found = {t, a};
      }
    }
    return uses == 1 && window.dilation == 1 ? found : std::pair(-1, -1);
  }

  bool is_worth_splitting(const Node& node) {
    int64_t phases = 1;
    for (int a = 0; a < node.rank(); ++a) {
      const Subscript& s = node.attrs.subscripts[2][a];
      if (!is_strided(s)) continue;
      if (filter_of(node.attrs.subscripts, s).first < 0 || s.stride > kMostPhases) return false;
      if ((phases *= s.stride) > kMostPhases) return false;
    }
    if (phases == 1) return false;
    double terms = 1;
    for (int64_t extent : label_extents(node)) terms *= std::max<int64_t>(extent, 1);
    const Costs& costs = target_.costs;
    const double after = terms / (0.8 * costs.per_cycle * target_.lanes()) +
                         phases * costs.kernel_start + costs.element_trip * node.type.elements();
    return costs_.best_cycles(node) > kLeastGain * after;
  }

  Value split(const std::vector<Value>& operands, const std::vector<Subscripts>& subscripts,
              Dims shape) {
    const auto axis =
        static_cast<int>(std::ranges::find_if(subscripts[2], is_strided) - subscripts[2].begin());
    if (axis == std::ssize(shape)) return b_.contract(operands[0], operands[1], subscripts, shape);
    const Subscript window = subscripts[2][axis];
    const auto [filter, taps_axis] = filter_of(subscripts, window);
    const int64_t taps = operands[filter]->shape()[taps_axis];
    const int64_t extent = shape[axis];
    shape[axis] = ceil_div(extent, window.stride);
    Dims with_phase = shape;
    with_phase.insert(with_phase.begin() + axis + 1, 1);

    std::vector<Value> phases;
    for (int64_t phase = 0; phase < window.stride; ++phase) {
      const int64_t first =
          ((phase + window.padding) % window.stride + window.stride) % window.stride;
      if (first >= taps) {
        phases.push_back(b_.full({arithmetic_type(operands[0]->dtype()), with_phase}, 0));
        continue;
      }
      Dims part = operands[filter]->shape();
      Dims offsets(part.size());
      Dims steps(part.size(), 1);
      part[taps_axis] = ceil_div(taps - first, window.stride);
      offsets[taps_axis] = first;
      steps[taps_axis] = window.stride;
      std::vector<Value> own = operands;
      own[filter] = b_.slice(operands[filter], offsets, steps, part);
      std::vector<Subscripts> unstrided = subscripts;
      unstrided[2][axis] = {window.label, window.tap, 1, 1,
                            (phase + window.padding - first) / window.stride};
      phases.push_back(b_.reshape(split(own, unstrided, shape), with_phase));
    }
    shape[axis] *= window.stride;
    return b_.slice_axis(b_.reshape(b_.concat(phases, axis + 1), shape), axis, 0, extent);
  }

  const Target& target_;
  ContractionCosts costs_;
};

}  // namespace

std::optional<Program> split_strides(const Program& program, const Target& target) {
  return rewrite_if_needed<StrideSplitter>(program, target);
}

}  // namespace tremula
