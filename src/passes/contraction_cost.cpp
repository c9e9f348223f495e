#include "passes/contraction_cost.h"

#include <algorithm>

#include "ir/ops.h"
#include "passes/windows.h"

namespace tremula {
namespace {

constexpr double kUsesWorthADot = 32;

}  // namespace

bool suits_dot_instruction(const Node& contraction, const Target& target) {
  if (target.dot < 0) return false;
  const Dims extents = label_extents(contraction);
  const double terms = terms_of(contraction);
  auto is_unguarded = [&](const Subscript& s, int64_t extent) {
    return !s.is_lookup() && !(s.is_window() && overhangs(s, extents, extent));
  };
  for (int k = 0; k < 2; ++k) {
    Value operand = contraction.operands[k];
    if (operand->dtype() != DType::BF16 || terms < kUsesWorthADot * operand->type.elements() ||
        !std::ranges::equal(contraction.attrs.subscripts[k], operand->shape(), is_unguarded))
      return false;
  }
  return std::ranges::none_of(contraction.attrs.subscripts[2], &Subscript::is_window);
}

std::vector<ContractionCosts::Choice> ContractionCosts::choices(const Node& contraction) {
  const Dims extents = label_extents(contraction);
  std::vector<ContractionAxis> axes;
  for (int64_t extent : extents) axes.push_back({std::max<int64_t>(extent, 1), false, false, true});
  Dims strided;
  Dims sliding;
  double share = 1;
  for (int t = 0; t < 3; ++t) {
    const Dims& shape = t < 2 ? contraction.operands[t]->shape() : contraction.shape();
    auto note = [&](int64_t label) {
      if (t == 0) axes[label].in_lhs = true;
      if (t == 1) axes[label].in_rhs = true;
      if (t == 2) axes[label].reduced = false;
    };
    for (size_t a = 0; a < shape.size(); ++a) {
      const Subscript& s = contraction.attrs.subscripts[t][a];
      note(s.label);
      if (s.is_lookup()) strided.push_back(s.label);
      if (!s.is_window()) continue;
      if (t < 2) note(s.tap);
      if (extents[s.tap] > 1) sliding.push_back(s.label);
      if (t == 2 || overhangs(s, extents, shape[a]))
        axes[s.label].guarded = axes[s.tap].guarded = true;
      if (s.stride != 1) strided.push_back(s.label);
      if (s.dilation != 1) strided.push_back(s.tap);
      share *= share_inside(s, extents, shape[a]);
    }
  }
  std::vector<Choice> choices;
  const int bytes = size_of(contraction.dtype() == DType::F64 ? DType::F64 : DType::F32);
  for (int label = -1; label < std::ssize(axes); ++label) {
    if (label >= 0 && (axes[label].guarded || axes[label].extent == 1 || contains(strided, label)))
      continue;
    const int lanes = label < 0 ? 1 : target_.lanes_for(axes[label].extent, bytes);
    auto [entry, is_new] = known_.try_emplace({axes, label, lanes});
    if (is_new) entry->second = best_register_tile(axes, label, lanes, target_).cycles;
    double cycles = entry->second;
    if (label >= 0 && contains(sliding, label)) cycles *= target_.costs.unaligned_loads;
    const bool is_depthwise =
        label >= 0 && axes[label].in_lhs && axes[label].in_rhs && !axes[label].reduced;
    if (is_depthwise && !sliding.empty() && std::ranges::none_of(axes, &ContractionAxis::guarded)) {
      // Overlapping windows share their loads; see `slide_window`.
      double vectors = 1 / (lanes * balance(axes[label].extent, lanes));
      for (const ContractionAxis& axis : axes) vectors *= axis.extent;
      cycles = std::min(cycles, target_.costs.sliding_term * vectors);
    }
    choices.push_back({label, cycles * share});
  }
  return choices;
}

double ContractionCosts::best_cycles(const Node& contraction) {
  const double cycles = std::ranges::min(choices(contraction), {}, &Choice::cycles).cycles;
  return suits_dot_instruction(contraction, target_) ? cycles / target_.costs.dot_gain : cycles;
}

}  // namespace tremula
