#pragma once

#include <limits>
#include <map>
#include <unordered_map>

#include "ir/graph.h"

namespace tremula {

/// Bounds on parts of values, as far as constants decide them. It sees through masks: it takes
/// `x + -inf` for `-inf`, and `0 * x` for 0, as they are for any finite x.
class ValueRanges {
 public:
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();

  struct Range {
    double low = -kInfinity;
    double high = kInfinity;

    bool is(double value) const { return low == value && high == value; }
  };
  /// The first position and the end, along each axis.
  using Box = std::vector<std::pair<int64_t, int64_t>>;

  /// It evaluates constants of up to so many elements. The reference is slow.
  explicit ValueRanges(int64_t most_evaluated = 1 << 15) : most_evaluated_(most_evaluated) {}

  static Box whole(const Dims& shape);
  Range of(Value value, const Box& box);

 private:
  Range find(Value value, const Box& box);
  Range of_elementwise(Value value, const Box& box);
  /// Null unless it is small and follows from constants alone.
  const Tensor* evaluated(Value value);

  int64_t most_evaluated_;
  std::map<std::pair<Value, Box>, Range> ranges_;
  std::unordered_map<Value, std::shared_ptr<const Tensor>> tensors_;
  int depth_ = 0;
};

}  // namespace tremula
