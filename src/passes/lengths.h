#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "ir/builder.h"

namespace tremula {

/// A polynomial in some scalars of a program, in a canonical form. It shows that an axis is as long
/// as those that were merged into it, however the program spells that product.
class Length {
 public:
  Length(int64_t constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)

  Length operator+(const Length& other) const;
  Length operator*(const Length& other) const;
  bool operator==(const Length& other) const = default;
  /// Empty unless that is a whole number for all values of the scalars.
  std::optional<Length> divided_by(int64_t divisor) const;
  bool is_positive_constant() const { return terms_.empty() && constant_ > 0; }

 private:
  friend class Lengths;

  void add(Dims factors, int64_t coefficient);
  bool is_small() const;

  int64_t constant_;
  std::map<Dims, int64_t> terms_;  // from the sorted numbers of some scalars, to a coefficient
};

/// Translates between lengths and the i64 scalars of the program that is being built.
class Lengths {
 public:
  explicit Lengths(Builder& builder) : b_(builder) {}

  Length of(Value scalar, int depth = 0);
  Value value_of(const Length& length, DType dtype);

 private:
  std::optional<Length> expanded(Value scalar, int depth);

  Builder& b_;
  std::vector<Value> scalars_;
  std::unordered_map<Value, Length> known_;
};

}  // namespace tremula
