#pragma once

#include <optional>
#include <span>

#include "ir/builder.h"

namespace tremula {

/// A stretch of nodes that can be added again, on other operands.
///
/// The builder merges a reshape, transpose or broadcast with the one before it. So a fragment may
/// use the values behind its operands, and fits only operands that have the same `signature`.
class Fragment {
 public:
  /// Equal for operands of which the builder makes the same nodes. None if their views are too
  /// many to be worth comparing.
  static std::optional<Dims> signature(std::span<const Value> operands);

  /// The nodes of `block` from `start` on. None if they use a value that does not come from
  /// `operands`, or if one of them is a loop or must exist only once.
  static std::optional<Fragment> of(const Block& block, size_t start,
                                    std::span<const Value> operands,
                                    std::span<const Value> results);

  /// Adds the nodes, with the builder's origin, and gives their results.
  std::vector<Value> copy(Builder& builder, std::span<const Value> operands) const;

  bool has_checks() const;

 private:
  /// Values are numbered: the operands and those behind them, and then the fragment's own.
  struct Step {
    Op op;
    Type type;
    std::vector<size_t> operands;
    Attrs attrs;
  };

  size_t given_ = 0;
  std::vector<Step> steps_;
  std::vector<size_t> results_;
};

}  // namespace tremula
