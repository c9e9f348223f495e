#include "ir/fragment.h"

#include <algorithm>
#include <unordered_map>

#include "ir/error.h"

namespace tremula {
namespace {

// A loop that only rearranges a tensor makes a chain that grows with each iteration.
constexpr size_t kLongestChain = 12;

bool merges(Value node) {
  return node->op == Op::Reshape || node->op == Op::Transpose || node->op == Op::Broadcast;
}

/// Each operand, followed by the values behind it.
std::optional<std::vector<Value>> with_sources(std::span<const Value> operands) {
  std::vector<Value> values;
  for (Value value : operands) {
    values.push_back(value);
    for (size_t length = 0; merges(value); ++length) {
      if (length == kLongestChain) return std::nullopt;
      value = value->operands[0];
      values.push_back(value);
    }
  }
  return values;
}

bool can_be_copied(Value node) {
  return is_pure(node) || node->op == Op::Constant || node->op == Op::Iota || node->op == Op::Check;
}

}  // namespace

std::optional<Dims> Fragment::signature(std::span<const Value> operands) {
  const auto values = with_sources(operands);
  if (!values) return std::nullopt;
  Dims words;
  std::unordered_map<Value, int64_t> numbers;
  for (Value value : *values) {
    const int64_t number = numbers.emplace(value, numbers.size()).first->second;
    const int64_t op = merges(value) ? static_cast<int64_t>(value->op) : -1;
    words.insert(words.end(), {number, op, static_cast<int64_t>(value->dtype()), value->rank()});
    words.insert(words.end(), value->shape().begin(), value->shape().end());
    if (!merges(value)) continue;
    words.push_back(std::ssize(value->attrs.axes));
    words.insert(words.end(), value->attrs.axes.begin(), value->attrs.axes.end());
  }
  return words;
}

std::optional<Fragment> Fragment::of(const Block& block, size_t start,
                                     std::span<const Value> operands,
                                     std::span<const Value> results) {
  const auto given = with_sources(operands);
  if (!given) return std::nullopt;
  Fragment fragment;
  std::unordered_map<Value, size_t> numbers;
  for (Value value : *given) numbers.emplace(value, fragment.given_++);

  auto number_all = [&](std::span<const Value> values, std::vector<size_t>& out) {
    for (Value value : values) {
      const auto found = numbers.find(value);
      if (found == numbers.end()) return false;
      out.push_back(found->second);
    }
    return true;
  };
  for (size_t i = start; i < block.nodes.size(); ++i) {
    Value node = block.nodes[i].get();
    Step step{node->op, node->type, {}, node->attrs};
    if (!can_be_copied(node) || !number_all(node->operands, step.operands)) return std::nullopt;
    numbers.emplace(node, fragment.given_ + fragment.steps_.size());
    fragment.steps_.push_back(std::move(step));
  }
  if (!number_all(results, fragment.results_)) return std::nullopt;
  return fragment;
}

std::vector<Value> Fragment::copy(Builder& builder, std::span<const Value> operands) const {
  std::vector<Value> values = with_sources(operands).value_or(std::vector<Value>{});
  require(values.size() == given_, "a fragment got operands of another signature");
  auto numbered = [&](const std::vector<size_t>& numbers) {
    std::vector<Value> chosen;
    chosen.reserve(numbers.size());
    for (size_t number : numbers) chosen.push_back(values[number]);
    return chosen;
  };
  for (const Step& step : steps_)
    values.push_back(builder.add(step.op, step.type, numbered(step.operands), step.attrs));
  return numbered(results_);
}

bool Fragment::has_checks() const {
  return std::ranges::any_of(steps_, [](const Step& step) { return step.op == Op::Check; });
}

}  // namespace tremula
