#pragma once

#include <optional>
#include <set>
#include <unordered_set>

#include "ir/builder.h"

namespace tremula {

/// A loop with carries, such as a recurrent layer, that treats its samples independently. So it can
/// run on more or fewer of them.
class Recurrence {
 public:
  /// Of values from outside the loop.
  struct Surroundings {
    std::function<bool(Value)> has_samples;
    std::function<bool(Value, int axis)> may_cut;  // also asked of the body's nodes
  };
  /// How to make the new loop.
  struct Resizing {
    std::function<Value(Value)> whole;          // an outer value without samples
    std::function<Value(Value, int axis)> cut;  // one with the new number of them
    std::function<int64_t(int64_t)> extent;
  };

  static std::optional<Recurrence> find(const Node& loop, const Surroundings& surroundings);

  /// Where a result of the loop has its samples.
  int axis_of(int64_t result) const { return result_axes_[result]; }
  std::vector<Value> resized(Builder& b, const Resizing& resizing) const;

 private:
  using Cuts = std::set<std::pair<Value, int>>;  // the body's nodes, with their sample axes

  explicit Recurrence(const Node& loop) : loop_(&loop) {}
  bool cut_results(const Surroundings& surroundings);
  bool cut(Value value, int axis, const Surroundings& surroundings, Cuts& cuts) const;
  bool has_samples(Value value, const Surroundings& surroundings) const;

  const Node* loop_;
  std::unordered_set<Value> own_;
  std::unordered_set<Value> with_samples_;
  Cuts cuts_;
  std::vector<int> result_axes_;
};

}  // namespace tremula
