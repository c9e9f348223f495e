// Computes just the box of each value that is both used and not known to be zero. So a Fourier
// layer that keeps few modes transforms only those, and a head whose last position is read runs
// once.

#include <ranges>

#include "ir/ops.h"
#include "ir/rewriter.h"
#include "passes/boxes.h"
#include "passes/passes.h"

namespace tremula {
namespace {

constexpr double kMostKept = 0.75;  // of an axis; more is not worth losing its round size

bool is_worth_cropping(Interval range, int64_t extent) {
  return range.size() <= kMostKept * extent;
}

bool can_crop(const Node& node, int axis) {
  switch (node.op) {
    case Op::Slice:
    case Op::Pad: return node.attrs.steps[axis] == 1;
    case Op::Elementwise:
    case Op::Transpose:
    case Op::Broadcast:
    case Op::Reduce:
    case Op::Concat:
    case Op::Update:
    case Op::Contract: return axis_map(node).result[axis] != AxisMap::kOpaque;
    case Op::Reshape: return matching_axis(node, 0, axis) >= 0;
    default: return false;
  }
}

class Cropper : public Rewriter {
 public:
  explicit Cropper(const Program& source) : Rewriter(source), nonzero_(source) {
    boxes_.reserve(source.main.nodes.size());
    choose_boxes(source.main);
  }

  bool has_work() const { return saves_products_; }

 private:
  void use(Value value, const Bounds& box) {
    const auto [entry, is_new] = boxes_.try_emplace(value, box);
    if (!is_new) entry->second = joined(std::move(entry->second), box);
  }

  void choose_boxes(const Block& block) {
    for (Value result : block.results) use(result, whole_box(result));
    for (const auto& owned : std::views::reverse(block.nodes)) {
      Value node = owned.get();
      if (node->body) choose_boxes(*node->body);
      if (!boxes_.contains(node)) boxes_[node] = whole_box(node);
      Bounds& box = boxes_.at(node);
      const Bounds nonzero = nonzero_.of(node);
      for (int a = 0; a < node->rank(); ++a) {
        const Interval range = box[a].within(nonzero[a]);
        const bool crops = is_worth_cropping(range, node->shape()[a]) && can_crop(*node, a);
        const Interval never_empty = range.size() ? range : Interval{0, 1};
        box[a] = crops ? never_empty : Interval{0, node->shape()[a]};
      }
      if (node->op == Op::Elementwise) {  // the commonest, which needs its own box of each operand
        for (Value operand : node->operands) use(operand, box);
        continue;
      }
      const std::vector<Bounds> needed = needs_of(*node, box);
      for (size_t k = 0; k < needed.size(); ++k) {
        use(node->operands[k], needed[k]);
        saves_products_ |= node->op == Op::Contract && needed[k] != whole_box(node->operands[k]);
      }
    }
  }

  /// The box of each operand that this box of the node is made from.
  std::vector<Bounds> needs_of(const Node& node, const Bounds& box) const {
    std::vector<Bounds> needs;
    for (Value operand : node.operands) needs.push_back(whole_box(operand));
    for (int a = 0; a < node.rank(); ++a) {
      if ((node.op == Op::Slice || node.op == Op::Pad) && node.attrs.steps[a] == 1) {
        const int64_t offset =
            node.op == Op::Slice ? node.attrs.offsets[a] : -node.attrs.offsets[a];
        const Interval range = box[a].shifted(offset).within(needs[0][a]);
        needs[0][a] = range.size() ? range : Interval{0, 1};
        continue;
      }
      for (size_t k = 0; k < needs.size() && box[a].size() < node.shape()[a]; ++k) {
        if (const int axis = matching_axis(node, k, a); axis >= 0) needs[k][axis] = box[a];
      }
    }
    if (node.op == Op::Contract) drop_zero_terms(node, needs);
    return needs;
  }

  void drop_zero_terms(const Node& contraction, std::vector<Bounds>& needs) const {
    const AxisMap map = axis_map(contraction);
    for (size_t k = 0; k < 2; ++k) {
      Value factor = contraction.operands[k];
      for (int a = 0; a < factor->rank(); ++a) {
        const int64_t label = map.operands[k][a];
        const Interval range = nonzero_.of(factor)[a];
        const int other = position_of(map.operands[1 - k], label);
        if (label != AxisMap::kOpaque && !contains(map.result, label) && other >= 0 &&
            range.size() && is_worth_cropping(range, factor->shape()[a]) &&
            is_finite_constant(contraction.operands[1 - k]))
          needs[k][a] = needs[1 - k][other] = range;
      }
    }
  }

  Value part_of(Value old, const Bounds& wanted) {
    const Bounds& held = boxes_.at(old);
    Dims offsets;
    Dims shape;
    bool is_held = true;
    for (size_t a = 0; a < held.size(); ++a) {
      offsets.push_back(wanted[a].begin - held[a].begin);
      shape.push_back(wanted[a].size());
      is_held &= wanted[a].within(held[a]) == wanted[a];
    }
    const Dims steps(held.size(), 1);
    if (is_held) return b_.slice(cropped_.at(old), offsets, steps, shape);
    for (int64_t& offset : offsets) offset = -offset;
    return b_.pad(cropped_.at(old), offsets, steps, shape);
  }

  Value rewrite(Value node) override {
    if (!is_pure(node)) return cropped_[node] = clone(node);
    const Bounds& box = boxes_.at(node);
    const std::vector<Bounds> needs = needs_of(*node, box);
    std::vector<Value> operands = node->operands;
    for (size_t k = 0; k < needs.size(); ++k) operands[k] = part_of(operands[k], needs[k]);
    Attrs attrs = node->attrs;
    Dims shape;
    for (int a = 0; a < node->rank(); ++a) {
      shape.push_back(box[a].size());
      if (node->op == Op::Slice) attrs.offsets[a] += box[a].begin - needs[0][a].begin;
      if (node->op == Op::Pad) attrs.offsets[a] += needs[0][a].begin - box[a].begin;
    }
    cropped_[node] = b_.add(node->op, {node->dtype(), shape}, operands, attrs);
    return part_of(node, whole_box(node));
  }

  NonzeroBoxes nonzero_;
  std::unordered_map<Value, Bounds>
      boxes_;  // what is used and, once that is known, what is computed
  std::unordered_map<Value, Value> cropped_;
  bool saves_products_ = false;
};

}  // namespace

std::optional<Program> crop(const Program& program) {
  Cropper cropper(program);
  if (!cropper.has_work()) return std::nullopt;
  return cropper.run();
}

}  // namespace tremula
