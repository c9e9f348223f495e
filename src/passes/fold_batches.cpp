// Folding runs `factor` iterations of a loop as one. A value that differs between iterations holds
// all of them, either as the major part of one of its own axes (so a batch of 40 becomes one of
// 400) or, where an op mixes that axis, on a new leading axis (so BatchNorm still sees batches of
// 40). Views convert between the forms, so the choice affects speed only.

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "ir/ops.h"
#include "ir/remarks.h"
#include "ir/rewriter.h"
#include "passes/passes.h"
#include "passes/recurrences.h"

namespace tremula {
namespace {

using Values = std::vector<Value>;
using NodeSet = std::unordered_set<Value>;

constexpr int kLeading = -1;
// A contraction's result is usually kept with an activation of it and a gradient.
constexpr int64_t kCopiesOfActivation = 3;

struct Folded {
  Value value;
  int axis;
};

/// Which nodes of a loop's body differ between iterations, and which wait for the iteration before.
struct Dependence {
  NodeSet varying;
  NodeSet sequential;
  std::unordered_map<Value, int> uses;
  std::unordered_map<Value, Recurrence> recurrences;
  Value obstacle = nullptr;
  std::string_view reason;  // why it stops the folding
  int64_t bytes_per_iteration = 0;

  explicit Dependence(const Node& loop) {
    for (const auto& node : loop.body->nodes) classify(node.get());
    for (Value result : loop.body->results) ++uses[result];
    // A loop that only feeds pieces to its carries, as folding leaves behind, has nothing to gain.
    if (std::ranges::none_of(varying, [](Value v) { return !is_view(v) && v->op != Op::Counter; }))
      refuse(&loop, "nothing in it differs between iterations");
  }

 private:
  void refuse(Value node, std::string_view why) {
    if (obstacle) return;
    obstacle = node;
    reason = why;
  }

  /// An inner loop that cannot be folded itself can still take more samples.
  bool takes_more_samples(Value loop) {
    const Values inputs = inputs_of(loop);
    auto varies = [&](Value v) { return varying.contains(v); };
    if (std::ranges::none_of(inputs, varies) ||
        std::ranges::any_of(inputs, [&](Value v) { return sequential.contains(v); }))
      return false;
    auto found = Recurrence::find(*loop, {varies, [](Value, int) { return true; }});
    if (!found || !Dependence(*loop).obstacle) return false;
    recurrences.emplace(loop, std::move(*found));
    varying.insert(loop);
    for (Value input : inputs) uses[input] += 2;
    for (const Type& type : result_types(*loop)) bytes_per_iteration += type.bytes();
    return true;
  }

  void classify(Value node) {
    if (node->op == Op::Loop && takes_more_samples(node)) return;
    auto follows = [&](const NodeSet& set) {
      return std::ranges::any_of(node->operands, [&](Value v) { return set.contains(v); });
    };
    for (Value operand : node->operands) ++uses[operand];
    if (!has_value(node) && node->op != Op::Check)
      refuse(node, "a loop or an effect keeps its order");
    if (node->op == Op::Carry || follows(sequential)) {
      sequential.insert(node);
      if (node->op == Op::Contract || node->op == Op::Piece)
        refuse(node, "it waits for the iteration before");
    } else if (node->op == Op::Counter || follows(varying)) {
      varying.insert(node);
      if (node->op == Op::Piece && varying.contains(node->operands[0]))
        refuse(node, "what it cuts differs between iterations");
      if (node->op != Op::Contract) return;
      count_activation(node);
      for (Value indices : node->operands | std::views::drop(2)) {
        if (varying.contains(indices))
          refuse(node, "its sparsity pattern differs between iterations");
      }
    }
  }

  void count_activation(Value contraction) {
    // A product of two varying values may be a weight's gradient, which folding does not enlarge.
    int64_t bytes = contraction->type.bytes();
    if (varying.contains(contraction->operands[0]) && varying.contains(contraction->operands[1])) {
      bytes = std::min(bytes, contraction->operands[0]->type.bytes());
    }
    bytes_per_iteration +=
        kCopiesOfActivation * bytes / 2;  // half of the contractions are backward
  }
};

Attrs with_leading_axis(const Node& node, const std::vector<bool>& operand_has_it) {
  Attrs attrs = node.attrs;
  for (int64_t& axis : attrs.axes) ++axis;
  if (node.op == Op::Transpose || node.op == Op::Broadcast) attrs.axes = prepend(0, attrs.axes);
  if (node.op == Op::Slice || node.op == Op::Pad || node.op == Op::Update) {
    attrs.offsets = prepend(0, attrs.offsets);
    attrs.steps = prepend(1, attrs.steps);
  }
  for (size_t t = 0; t < attrs.subscripts.size(); ++t) {
    if (t < 2 && !operand_has_it[t]) continue;
    attrs.subscripts[t].insert(attrs.subscripts[t].begin(), {std::ssize(label_extents(node))});
  }
  return attrs;
}

class BatchFolder : public Rewriter {
 public:
  BatchFolder(const Program& source, int64_t budget) : Rewriter(source), budget_(budget) {}

 private:
  Value rewrite(Value node) override {
    if (node->op != Op::Loop || node->attrs.workers || node->attrs.in_flight) return clone(node);
    const Dependence dependence(*node);
    const int64_t iterations = node->attrs.limit;
    const int64_t factor =
        factor_for(iterations, budget_ / std::max<int64_t>(dependence.bytes_per_iteration, 1));
    if (dependence.obstacle) {
      remark(dependence.obstacle, "its loop is not folded: ", dependence.reason);
      return clone(node);
    }
    if (factor < iterations)
      remark(node, "folds ", factor, " of ", iterations, " iterations: each takes ",
             dependence.bytes_per_iteration, " bytes of a budget of ", budget_);
    if (factor < 2) return clone(node);

    dependence_ = &dependence;
    const int64_t rest = iterations % factor;
    Values results = fold_iterations(*node, mapped(node->operands), 0, iterations - rest, factor);
    if (rest) {
      const Values carries(results.begin(), results.begin() + std::ssize(node->operands));
      const Values later = fold_iterations(*node, carries, iterations - rest, rest, rest);
      for (size_t i = 0; i < results.size(); ++i) {
        const Yield yield = node->attrs.yields[i];
        results[i] = yield == Yield::Stack ? b_.concat({results[i], later[i]}, 0)
                     : yield == Yield::Sum ? b_.apply(Fn::Add, {results[i], later[i]})
                                           : later[i];
      }
    }
    results_[node] = results;
    return nullptr;
  }

  /// A divisor if there is a large one, since the rest would need kernels of its own.
  static int64_t factor_for(int64_t iterations, int64_t most) {
    most = std::clamp<int64_t>(most, 1, iterations);
    for (int64_t divisor = most; 2 * divisor >= most; --divisor) {
      if (iterations % divisor == 0) return divisor;
    }
    return ceil_div(iterations, ceil_div(iterations, most));
  }

  Values fold_iterations(const Node& loop, const Values& initial, int64_t first, int64_t count,
                         int64_t factor) {
    first_iteration_ = first;
    iterations_ = count;
    factor_ = factor;
    const auto& yields = loop.attrs.yields;
    b_.origin = loop.origin;
    return b_.loop(
        count / factor, initial, {yields.begin() + std::ssize(initial), yields.end()},
        [&](Value counter, const Values& carries) { return fold_body(loop, counter, carries); });
  }

  bool varies(Value old) const { return dependence_->varying.contains(old); }

  Values fold_body(const Node& loop, Value counter, const Values& carries) {
    for (const auto& owned : loop.body->nodes) {
      Value node = owned.get();
      b_.origin = node->origin;
      if (varies(node)) {
        folded_[node] = fold(node, counter);
      } else if (!dependence_->sequential.contains(node)) {
        visit(node);
      }
    }
    const Values in_sequence = carries.empty() ? carries : run_in_sequence(loop, carries);
    auto next_in_sequence = in_sequence.begin() + std::ssize(carries);
    Values results(in_sequence.begin(), next_in_sequence);
    for (size_t i = carries.size(); i < loop.attrs.yields.size(); ++i) {
      Value old = loop.body->results[i];
      if (dependence_->sequential.contains(old)) {
        results.push_back(*next_in_sequence++);
        continue;
      }
      switch (loop.attrs.yields[i]) {
        case Yield::Stack: results.push_back(merged(old, 0)); break;
        case Yield::Sum: results.push_back(summed(old)); break;
        default:
          results.push_back(
              b_.reshape(b_.slice_axis(leading(old), 0, factor_ - 1, 1), old->shape()));
      }
    }
    return results;
  }

  /// What depends on the carries stays a loop: running statistics become a scan.
  Values run_in_sequence(const Node& loop, const Values& initial) {
    Values needed(loop.body->results.begin(), loop.body->results.begin() + std::ssize(initial));
    std::vector<Yield> yields;
    for (size_t i = initial.size(); i < loop.attrs.yields.size(); ++i) {
      if (!dependence_->sequential.contains(loop.body->results[i])) continue;
      needed.push_back(loop.body->results[i]);
      yields.push_back(loop.attrs.yields[i]);
    }
    const Values next = needed;
    Values steps;
    for (const auto& node : loop.body->nodes) {
      if (!dependence_->sequential.contains(node.get())) continue;
      steps.push_back(node.get());
      needed.insert(needed.end(), node->operands.begin(), node->operands.end());
    }
    return b_.loop(factor_, initial, yields, [&](Value counter, const Values& carries) {
      for (Value old : needed) {
        if (varies(old)) map_[old] = b_.reshape(b_.piece(leading(old), counter), old->shape());
      }
      for (Value step : steps)
        map_[step] = step->op == Op::Carry ? carries[step->attrs.id] : clone(step);
      return mapped(next);
    });
  }

  Value leading(Value old) {
    if (!varies(old)) {
      Dims axes = sequence(old->rank() + 1);
      axes.erase(axes.begin());
      return b_.broadcast(mapped(old), prepend(factor_, old->shape()), axes);
    }
    const auto [value, axis] = folded_.at(old);
    if (axis == kLeading) return value;
    Dims split = old->shape();
    split.insert(split.begin() + axis, factor_);
    return b_.move_axis(b_.reshape(value, split), axis, 0);
  }

  Dims widened(Dims shape, int axis) const {
    shape[axis] *= factor_;
    return shape;
  }

  Value merged(Value old, int axis) {
    if (varies(old) && folded_.at(old).axis == axis) return folded_.at(old).value;
    return b_.reshape(b_.move_axis(leading(old), 0, axis), widened(old->shape(), axis));
  }

  /// A label along which the node can be widened, best one that the operands are folded into.
  int64_t pick_label(Value node, const AxisMap& map, bool kept) const {
    Dims candidates;
    Dims fallbacks;
    for (size_t k = 0; k < node->operands.size(); ++k) {
      if (!varies(node->operands[k])) continue;
      const int axis = folded_.at(node->operands[k]).axis;
      if (axis != kLeading) candidates.push_back(map.operands[k][axis]);
      if (!kept || node->op == Op::Contract) fallbacks = map.operands[k];
    }
    candidates.insert(candidates.end(), fallbacks.begin(), fallbacks.end());
    for (int64_t label : candidates) {
      bool usable = label != AxisMap::kOpaque && contains(map.result, label) == kept;
      for (size_t k = 0; k < node->operands.size(); ++k) {
        const bool has_it = contains(map.operands[k], label);
        // Repeating a weight for every iteration would be right, but slow.
        if (varies(node->operands[k]) ? !has_it : has_it && node->op == Op::Contract)
          usable = false;
      }
      if (usable) return label;
    }
    return AxisMap::kOpaque;
  }

  Values widened_operands(Value node, const AxisMap& map, int64_t label) {
    Values operands;
    for (size_t k = 0; k < node->operands.size(); ++k) {
      const int axis = position_of(map.operands[k], label);
      operands.push_back(axis < 0 ? mapped(node->operands[k]) : merged(node->operands[k], axis));
    }
    return operands;
  }

  Folded fold(Value node, Value counter) {
    if (node->op == Op::Counter) {
      Value first = b_.apply(Fn::Mul, {counter, b_.scalar(DType::I64, {.integer = factor_})});
      first = b_.apply(Fn::Add, {first, b_.scalar(DType::I64, {.integer = first_iteration_})});
      return {b_.apply(Fn::Add, {first, b_.iota(DType::I64, factor_)}), kLeading};
    }
    if (node->op == Op::Piece) {
      const int64_t rows = node->shape()[0];
      return {b_.piece(b_.slice_axis(mapped(node->operands[0]), 0, first_iteration_ * rows,
                                     iterations_ * rows),
                       counter),
              0};
    }
    if (node->op == Op::Loop) {
      results_[node] = dependence_->recurrences.at(node).resized(
          b_, {[&](Value old) { return mapped(old); },
               [&](Value old, int axis) { return merged(old, axis); },
               [&](int64_t extent) { return extent * factor_; }});
      return {};
    }
    if (node->op == Op::Result)
      return {clone(node), dependence_->recurrences.at(node->operands[0]).axis_of(node->attrs.id)};
    if (node->op == Op::Check)
      return {b_.like(*node, {folded_.at(node->operands[0]).value}, {}), kLeading};

    const AxisMap map = axis_map(*node);
    if (const int64_t label = pick_label(node, map, true); label != AxisMap::kOpaque) {
      const int axis = position_of(map.result, label);
      return {b_.like(*node, widened_operands(node, map, label), widened(node->shape(), axis)),
              axis};
    }
    Values operands;
    std::vector<bool> has_axis;
    for (Value operand : node->operands) {
      has_axis.push_back(varies(operand) || node->op != Op::Contract);
      operands.push_back(has_axis.back() ? leading(operand) : mapped(operand));
    }
    const Type type{node->dtype(), prepend(factor_, node->shape())};
    return {b_.add(node->op, type, operands, with_leading_axis(*node, has_axis)), kLeading};
  }

  static bool is_linear(Value node) {
    if (node->op == Op::Pad) return node->attrs.scalar == Scalar{};
    return (is_view(node) && node->op != Op::Piece) || node->op == Op::Concat ||
           node->op == Op::Update || node->is(Fn::Add) || node->is(Fn::Sub) || node->is(Fn::Neg);
  }

  static bool is_sum(Value node) {
    if (node->op == Op::Scatter && !is_splat(node->operands[0], 0)) return false;
    return node->op == Op::Contract || ((node->op == Op::Reduce || node->op == Op::Scatter) &&
                                        node->attrs.reducer == Reducer::Sum);
  }

  /// The sum over the iterations. It moves into a sum that is there already, so that a weight's
  /// gradient is one contraction over all samples.
  Value summed(Value old) {
    b_.origin = old->origin;
    if (!varies(old) || dependence_->uses.at(old) > 1) return b_.reduce(leading(old), {0});
    const bool scales =
        old->is(Fn::Mul) && !std::ranges::all_of(old->operands, [&](Value v) { return varies(v); });
    const bool masks =
        old->is(Fn::Select) && !varies(old->operands[0]) && is_splat(old->operands[2], 0);
    if (is_linear(old) || scales || masks) {
      Values operands;
      for (Value v : old->operands)
        operands.push_back((scales || masks) && !varies(v) ? mapped(v) : summed(v));
      return b_.like(*old, operands, old->shape());
    }
    if (is_sum(old)) {
      const AxisMap map = axis_map(*old);
      if (const int64_t label = pick_label(old, map, false); label != AxisMap::kOpaque) {
        return b_.like(*old, widened_operands(old, map, label), old->shape());
      }
    }
    return b_.reduce(leading(old), {0});
  }

  int64_t budget_;
  int64_t first_iteration_ = 0;  // of those that are being folded
  int64_t iterations_ = 0;
  int64_t factor_ = 1;
  const Dependence* dependence_ = nullptr;
  std::unordered_map<Value, Folded> folded_;
};

}  // namespace

Program fold_batches(const Program& program, int64_t budget_bytes) {
  return BatchFolder(program, budget_bytes).run();
}

}  // namespace tremula
