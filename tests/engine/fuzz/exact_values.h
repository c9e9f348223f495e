#pragma once

#include <limits>
#include <unordered_map>

#include "choices.h"
#include "ir/builder.h"

namespace tremula {

/// The compiler may reorder floating-point sums and fuse a product into a sum. Both are exact on
/// small whole numbers, infinities and NaN. This knows which values are such, and makes others so.
class ExactValues {
 public:
  struct Range {
    double bound = std::numeric_limits<double>::infinity();  // of its finite elements, if whole
    bool finite = false;
  };
  static constexpr Range kSmall = {7, true};

  ExactValues(Builder& builder, Choices& choices) : b_(builder), choices_(choices) {}

  Range of(Value x) const;
  /// Records the range, unless the type cannot hold it. Returns `x`.
  Value note(Value x, Range range);
  Value convert(Value x, DType dtype) { return note(b_.convert(x, dtype), of(x)); }
  /// The largest bound within which a type is exact, with room to spare.
  static double capacity(DType dtype) { return is_half(dtype) ? 256 : 1 << 22; }

  /// Something that depends on `x` and, if the type is a float, is within the range.
  Value within(Value x, DType dtype, Range range);
  /// `x` without negative zeros and, if asked, NaN: their bits are the compiler's choice.
  Value canonical(Value x, bool without_nan);

 private:
  Builder& b_;
  Choices& choices_;
  std::unordered_map<Value, Range> ranges_;
};

}  // namespace tremula
