#pragma once

#include "passes/lengths.h"

namespace tremula {

/// Which positions of an axis are valid. They keep their order: the k-th of them is *logical*
/// position k, and lies at some *physical* position below the extent.
struct Positions {
  enum class Kind : uint8_t {
    Prefix,   // the first `length`
    Product,  // merged axes, the outermost first
    Concat,
  };

  Kind kind = Kind::Prefix;
  int64_t extent = 1;
  Length length = 1;
  std::vector<Positions> parts;

  static Positions prefix(int64_t extent, Length length) {
    return {Kind::Prefix, extent, std::move(length)};
  }
  static Positions all(int64_t extent) { return prefix(extent, extent); }
  /// Both give a prefix wherever that says the same.
  static Positions merged(const std::vector<Positions>& axes);
  static Positions concatenated(const std::vector<Positions>& axes);

  bool is_prefix() const { return kind == Kind::Prefix; }
  bool is_static() const { return is_prefix() && length == extent; }
  /// Whether both are the same set, given that their extents and their lengths are equal.
  bool agrees_with(const Positions& other) const;
  /// An outer axis and an inner one of this extent that merge into these positions, if there are.
  std::optional<std::pair<Positions, Positions>> split(int64_t inner_extent) const;
};

/// The narrowest type for computing with positions below this extent.
inline DType position_type(int64_t extent) { return extent < (1 << 30) ? DType::I32 : DType::I64; }

/// Adds the arithmetic on positions to a program. Each function works element by element.
class PositionBuilder {
 public:
  explicit PositionBuilder(Builder& builder) : lengths(builder), b_(builder) {}

  /// How many positions from this one on are valid, or minus how many are padding, at least.
  Value run_at(const Positions& positions, Value physical);
  Value is_valid(const Positions& positions, Value physical);
  /// Of a valid position. It also gives 0 for 0.
  Value logical_of(const Positions& positions, Value physical);
  /// Of a position below the length.
  Value physical_of(const Positions& positions, Value logical);
  /// `fn(x, length)`.
  Value apply(Fn fn, Value x, const Length& length);

  Lengths lengths;

 private:
  /// A position in each factor of a product.
  std::vector<Value> digits(const Positions& product, Value position, bool is_logical);
  /// `in_part(part, position in it, the part's start in the other numbering)`, for the part of a
  /// concatenation that holds the position.
  Value by_part(const Positions& concat, Value position, bool is_logical,
                const std::function<Value(const Positions&, Value, const Length&)>& in_part);
  Value translated(const Positions& positions, Value position, bool is_logical);

  Builder& b_;
};

}  // namespace tremula
