// A long sum with few results leaves cores idle, or has them all walk down the same rows. So each
// core gets a part of the terms, as with Halide's `rfactor`, and a second sum joins the parts.

#include <algorithm>

#include "ir/ops.h"
#include "ir/rewriter.h"
#include "passes/passes.h"

namespace tremula {
namespace {

constexpr int64_t kLeastTermsEach =
    256;  // so that the partial results are small beside the operands

Dims split_at(Dims shape, int axis, int64_t parts) {
  shape[axis] /= parts;
  shape.insert(shape.begin() + axis, parts);
  return shape;
}

class ReductionSplitter : public Rewriter {
 public:
  ReductionSplitter(const Program& source, const Target& target)
      : Rewriter(source), target_(target), threads_(target.threads) {}

 private:
  Value rewrite(Value node) override {
    const int threads = threads_;
    if (node->attrs.workers || node->attrs.in_flight) threads_ = 1;
    Value split = nullptr;
    if (threads > 1 && node->op == Op::Reduce && has_joining_fn(node->attrs.reducer))
      split = reduce(node);
    if (threads > 1 && node->op == Op::Contract && node->operands.size() == 2)
      split = contract(node);
    Value result = split ? split : clone(node);
    threads_ = threads;
    return result;
  }

  /// Or 0.
  int64_t parts_for(int64_t extent, int64_t terms) const {
    const int64_t most = std::min({extent, terms / kLeastTermsEach, int64_t{4} * threads_});
    for (int64_t parts = 2; parts <= most; ++parts) {
      if (extent % parts == 0 && balance(parts, threads_) >= 0.85) return parts;
    }
    return 0;
  }

  Value reduce(Value node) {
    Value x = node->operands[0];
    if (x->type.elements() < target_.min_shared_cycles * target_.lanes()) return nullptr;
    Dims axes = node->attrs.axes;
    // Axes before the first reduced one give each core whole rows already.
    const auto first = std::ranges::find_if(axes, [&](int64_t a) { return x->shape()[a] > 1; });
    if (first == axes.end() || product(std::span(x->shape()).first(*first)) >= threads_)
      return nullptr;
    const auto axis = static_cast<int>(*first);
    const int64_t parts = parts_for(x->shape()[axis], x->type.elements() / node->type.elements());
    if (!parts) return nullptr;
    const int64_t kept_before = axis - (first - axes.begin());
    for (int64_t& a : axes) a += a >= axis;
    Value partial = b_.reduce(b_.reshape(mapped(x), split_at(x->shape(), axis, parts)), axes,
                              node->attrs.reducer);
    return b_.reduce(partial, {kept_before}, node->attrs.reducer);
  }

  Value contract(Value node) {
    const int64_t read = node->operands[0]->type.bytes() + node->operands[1]->type.bytes();
    if (read < target_.l2_bytes || node->type.bytes() * threads_ * 16 > read) return nullptr;
    const AxisMap map = axis_map(*node);
    const Dims extents = label_extents(*node);
    int64_t terms = 1;
    for (int64_t extent : extents) terms *= std::max<int64_t>(extent, 1);
    terms /= node->type.elements();
    // Where one operand is small, the cores do better to share it.
    if (std::ranges::any_of(node->operands,
                            [&](Value x) { return x->type.bytes() < 4 * node->type.bytes(); }))
      return nullptr;
    for (int64_t label : map.operands[0]) {
      if (label == AxisMap::kOpaque || contains(map.result, label) ||
          !contains(map.operands[1], label))
        continue;
      const int64_t parts = parts_for(extents[label], terms);
      if (!parts) continue;
      std::vector<Subscripts> subscripts = node->attrs.subscripts;
      const Subscript part{std::ssize(extents)};
      std::vector<Value> operands;
      for (int k = 0; k < 2; ++k) {
        const int axis = position_of(map.operands[k], label);
        operands.push_back(b_.reshape(mapped(node->operands[k]),
                                      split_at(node->operands[k]->shape(), axis, parts)));
        subscripts[k].insert(subscripts[k].begin() + axis, part);
      }
      subscripts[2].insert(subscripts[2].begin(), part);
      return b_.reduce(
          b_.contract(operands[0], operands[1], subscripts, prepend(parts, node->shape())), {0});
    }
    return nullptr;
  }

  const Target& target_;
  int threads_;
};

}  // namespace

Program split_reductions(const Program& program, const Target& target) {
  return ReductionSplitter(program, target).run();
}

}  // namespace tremula
