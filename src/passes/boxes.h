#pragma once

#include <algorithm>
#include <unordered_map>

#include "ir/graph.h"

namespace tremula {

struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return std::max<int64_t>(end - begin, 0); }
  Interval shifted(int64_t by) const { return {begin + by, end + by}; }
  Interval within(Interval other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  Interval joined(Interval other) const {
    if (!size() || !other.size()) return size() ? *this : other;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  bool operator==(const Interval&) const = default;
};

/// A range along each axis of a tensor.
using Bounds = std::vector<Interval>;

Bounds whole_box(Value value);
Bounds joined(Bounds box, const Bounds& other);
/// The axis of operand `k` that has just the same indices as the node's `axis`, or -1.
int matching_axis(const Node& node, size_t k, int axis);
/// Whether it is a constant that turns no zero into NaN.
bool is_finite_constant(Value value);

/// For each value, a box outside which it is zero.
class NonzeroBoxes {
 public:
  explicit NonzeroBoxes(const Program& program);

  Bounds of(Value value) const;

 private:
  std::unordered_map<Value, Bounds> partial_;  // most values have their whole box
};

}  // namespace tremula
