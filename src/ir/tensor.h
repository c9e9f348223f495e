#pragma once

#include <bit>
#include <cstddef>
#include <vector>

#include "ir/type.h"

namespace tremula {

/// One element. Its dtype, kept elsewhere, says which member counts.
struct Scalar {
  double real = 0;
  int64_t integer = 0;

  static Scalar of(double value, DType dtype);
  bool operator==(const Scalar& other) const {
    return std::bit_cast<int64_t>(real) == std::bit_cast<int64_t>(other.real) &&
           integer == other.integer;
  }
};

/// Rounds to nearest even, or wraps, to a value that `dtype` holds.
Scalar fit(Scalar value, DType dtype);
/// Floats become integers by truncating, saturating at int64 and then wrapping. NaN gives 0.
Scalar convert(Scalar value, DType from, DType to);
Scalar load_scalar(const void* address, DType dtype);
void store_scalar(void* address, DType dtype, Scalar value);

/// A dense row-major array on the host: a constant, or a value in the interpreter.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(Type type) : type_(std::move(type)), bytes_(type_.bytes()) {}
  Tensor(Type type, const void* data);

  const Type& type() const { return type_; }
  std::byte* data() { return bytes_.data(); }
  const std::byte* data() const { return bytes_.data(); }

  int64_t offset(const Dims& index) const;
  Scalar get(int64_t offset) const;
  Scalar get(const Dims& index) const { return get(offset(index)); }
  void set(int64_t offset, Scalar value);
  void set(const Dims& index, Scalar value) { set(offset(index), value); }

  bool operator==(const Tensor&) const = default;

 private:
  Type type_;
  std::vector<std::byte> bytes_;
};

/// Calls `visit` with each index of `shape`, in row-major order.
template <class Visit>
void for_each_index(const Dims& shape, Visit visit) {
  Dims index(shape.size());
  for (int64_t left = product(shape); left > 0; --left) {
    visit(static_cast<const Dims&>(index));
    for (size_t axis = shape.size(); axis-- > 0 && ++index[axis] == shape[axis];) index[axis] = 0;
  }
}

}  // namespace tremula
