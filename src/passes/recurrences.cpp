#include "passes/recurrences.h"

#include <algorithm>
#include <map>

#include "ir/ops.h"

namespace tremula {

std::optional<Recurrence> Recurrence::find(const Node& loop, const Surroundings& surroundings) {
  if (loop.operands.empty() || loop.attrs.workers || loop.attrs.in_flight) return std::nullopt;
  Recurrence found(loop);
  bool multiplies = false;
  for (const auto& owned : loop.body->nodes) {
    Value node = owned.get();
    if (!has_value(node)) return std::nullopt;
    found.own_.insert(node);
    auto has_samples = [&](Value x) { return found.has_samples(x, surroundings); };
    if (node->op == Op::Carry || std::ranges::any_of(node->operands, has_samples))
      found.with_samples_.insert(node);
    multiplies |= node->op == Op::Contract;
  }
  if (!multiplies || !found.cut_results(surroundings)) return std::nullopt;
  return found;
}

bool Recurrence::has_samples(Value value, const Surroundings& surroundings) const {
  return own_.contains(value) ? with_samples_.contains(value) : surroundings.has_samples(value);
}

/// Each result takes the first axis that agrees with those before it.
bool Recurrence::cut_results(const Surroundings& surroundings) {
  for (size_t i = 0; i < loop_->body->results.size(); ++i) {
    Value result = loop_->body->results[i];
    for (int axis = loop_->attrs.yields[i] == Yield::Stack; result_axes_.size() == i; ++axis) {
      if (axis >= result->rank()) return false;
      Cuts tried = cuts_;
      const bool is_carry = i < loop_->operands.size();
      if (!cut(result, axis, surroundings, tried) ||
          (is_carry && !surroundings.may_cut(loop_->operands[i], axis)))
        continue;
      cuts_ = std::move(tried);
      result_axes_.push_back(axis);
    }
  }
  return std::ranges::all_of(cuts_, [&](const auto& each) {
    return each.first->op != Op::Carry || result_axes_[each.first->attrs.id] == each.second;
  });
}

bool Recurrence::cut(Value value, int axis, const Surroundings& surroundings, Cuts& cuts) const {
  for (std::vector<std::pair<Value, int>> pending = {{value, axis}}; !pending.empty();) {
    const auto [node, along] = pending.back();
    pending.pop_back();
    if (!own_.contains(node)) {
      if (!surroundings.may_cut(node, along)) return false;
      continue;
    }
    if (!cuts.emplace(node, along).second || node->op == Op::Carry) continue;
    const AxisMap map = axis_map(*node);
    const int64_t label = map.result[along];
    if (label == AxisMap::kOpaque || !surroundings.may_cut(node, along)) return false;
    for (size_t k = 0; k < node->operands.size(); ++k) {
      const int inner = position_of(map.operands[k], label);
      if (inner >= 0) pending.emplace_back(node->operands[k], inner);
      if (inner < 0 && has_samples(node->operands[k], surroundings)) return false;
    }
  }
  return true;
}

std::vector<Value> Recurrence::resized(Builder& b, const Resizing& resizing) const {
  constexpr int kWhole = -1;
  std::map<std::pair<Value, int>, Value> made;
  auto operand_axis = [](Value node, size_t k, int axis) {
    if (axis == kWhole) return kWhole;
    const AxisMap map = axis_map(*node);
    return position_of(map.operands[k], map.result[axis]);
  };
  auto axes_of = [&](Value node) {
    std::vector<int> axes(with_samples_.contains(node) ? 0 : 1, kWhole);
    for (int axis = 0; axis < node->rank(); ++axis) {
      if (cuts_.contains({node, axis})) axes.push_back(axis);
    }
    return axes;
  };

  // What comes from outside is made outside.
  auto bring = [&](Value value, int axis) {
    if (!own_.contains(value) && !made.contains({value, axis}))
      made[{value, axis}] = axis == kWhole ? resizing.whole(value) : resizing.cut(value, axis);
  };
  for (const auto& node : loop_->body->nodes) {
    for (int axis : axes_of(node.get())) {
      for (size_t k = 0; k < node->operands.size(); ++k)
        bring(node->operands[k], operand_axis(node.get(), k, axis));
    }
  }
  const std::vector<Value>& results = loop_->body->results;
  std::vector<Value> initial;
  for (size_t i = 0; i < results.size(); ++i) {
    bring(results[i], result_axes_[i]);
    if (i < loop_->operands.size())
      initial.push_back(resizing.cut(loop_->operands[i], result_axes_[i]));
  }

  auto body = [&](Value counter, const std::vector<Value>& carries) {
    for (const auto& owned : loop_->body->nodes) {
      Value node = owned.get();
      for (int axis : axes_of(node)) {
        std::vector<Value> operands = node->operands;
        for (size_t k = 0; k < operands.size(); ++k)
          operands[k] = made.at({operands[k], operand_axis(node, k, axis)});
        Dims shape = node->shape();
        if (axis != kWhole) shape[axis] = resizing.extent(shape[axis]);
        made[{node, axis}] = node->op == Op::Counter ? counter
                             : node->op == Op::Carry ? carries[node->attrs.id]
                             : node->op == Op::Piece ? b.piece(operands[0], operands[1])
                                                     : b.like(*node, operands, shape);
      }
    }
    std::vector<Value> yielded = results;
    for (size_t i = 0; i < results.size(); ++i) yielded[i] = made.at({results[i], result_axes_[i]});
    return yielded;
  };
  const std::vector<Yield>& yields = loop_->attrs.yields;
  b.origin = loop_->origin;
  return b.loop(loop_->attrs.limit, initial, {yields.begin() + std::ssize(initial), yields.end()},
                body);
}

}  // namespace tremula
