#include "ir/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace tremula {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double round_to_half(float value, DType dtype) {
  if (!std::isfinite(value) || value == 0) return value;
  const bool brain = dtype == DType::BF16;
  const int last_place = std::max(std::ilogb(value), brain ? -126 : -14) - (brain ? 7 : 10);
  const double rounded =
      std::ldexp(std::nearbyint(std::ldexp(double{value}, -last_place)), last_place);
  return std::abs(rounded) >= (brain ? 0x1p128 : 0x1p16) ? std::copysign(kInfinity, value)
                                                         : rounded;
}

double decode_f16(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  double magnitude = std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  if (exponent == 31) magnitude = fraction ? std::nan("") : kInfinity;
  return (bits >> 15) ? -magnitude : magnitude;
}

uint16_t encode_f16(double exact) {
  const int sign = std::signbit(exact) ? 0x8000 : 0;
  if (!std::isfinite(exact)) return sign | (std::isnan(exact) ? 0x7e00 : 0x7c00);
  const int exponent = exact == 0 ? -14 : std::max(std::ilogb(exact), -14);
  // A normal number's leading bit carries into the exponent field.
  return sign |
         (((exponent + 14) << 10) + static_cast<int>(std::ldexp(std::abs(exact), 10 - exponent)));
}

template <class T>
T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void write(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

}  // namespace

Scalar Scalar::of(double value, DType dtype) { return convert({.real = value}, DType::F64, dtype); }

Scalar fit(Scalar value, DType dtype) {
  switch (dtype) {
    case DType::Bool: return {.integer = value.integer != 0};
    case DType::U8: return {.integer = static_cast<uint8_t>(value.integer)};
    case DType::I8: return {.integer = static_cast<int8_t>(value.integer)};
    case DType::I16: return {.integer = static_cast<int16_t>(value.integer)};
    case DType::I32: return {.integer = static_cast<int32_t>(value.integer)};
    case DType::I64: return {.integer = value.integer};
    case DType::F16:
    case DType::BF16: return {.real = round_to_half(static_cast<float>(value.real), dtype)};
    case DType::F32: return {.real = static_cast<float>(value.real)};
    case DType::F64: break;
  }
  return {.real = value.real};
}

Scalar convert(Scalar value, DType from, DType to) {
  if (is_float(from) == is_float(to)) return fit(value, to);
  if (to == DType::F64) return {.real = static_cast<double>(value.integer)};
  if (is_float(to)) return fit({.real = static_cast<float>(value.integer)}, to);
  if (to == DType::Bool) return {.integer = value.real != 0};
  if (std::isnan(value.real)) return {};
  if (value.real >= 0x1p63) return fit({.integer = std::numeric_limits<int64_t>::max()}, to);
  return fit({.integer = static_cast<int64_t>(std::max(value.real, -0x1p63))}, to);
}

Scalar load_scalar(const void* address, DType dtype) {
  switch (dtype) {
    case DType::Bool:
    case DType::U8: return {.integer = read<uint8_t>(address)};
    case DType::I8: return {.integer = read<int8_t>(address)};
    case DType::I16: return {.integer = read<int16_t>(address)};
    case DType::I32: return {.integer = read<int32_t>(address)};
    case DType::I64: return {.integer = read<int64_t>(address)};
    case DType::F16: return {.real = decode_f16(read<uint16_t>(address))};
    case DType::BF16:
      return {.real = std::bit_cast<float>(uint32_t{read<uint16_t>(address)} << 16)};
    case DType::F32: return {.real = read<float>(address)};
    case DType::F64: break;
  }
  return {.real = read<double>(address)};
}

void store_scalar(void* address, DType dtype, Scalar value) {
  value = fit(value, dtype);
  const auto single = static_cast<float>(value.real);
  switch (dtype) {
    case DType::Bool:
    case DType::U8:
    case DType::I8: return write(address, static_cast<uint8_t>(value.integer));
    case DType::I16: return write(address, static_cast<int16_t>(value.integer));
    case DType::I32: return write(address, static_cast<int32_t>(value.integer));
    case DType::I64: return write(address, value.integer);
    case DType::F16: return write(address, encode_f16(value.real));
    case DType::BF16:
      return write(address, static_cast<uint16_t>(std::bit_cast<uint32_t>(single) >> 16));
    case DType::F32: return write(address, single);
    case DType::F64: return write(address, value.real);
  }
}

Tensor::Tensor(Type type, const void* data) : Tensor(std::move(type)) {
  std::memcpy(bytes_.data(), data, bytes_.size());
}

int64_t Tensor::offset(const Dims& index) const {
  int64_t offset = 0;
  for (int axis = 0; axis < type_.rank(); ++axis) offset = offset * type_.shape[axis] + index[axis];
  return offset;
}

Scalar Tensor::get(int64_t offset) const {
  return load_scalar(data() + offset * size_of(type_.dtype), type_.dtype);
}

void Tensor::set(int64_t offset, Scalar value) {
  store_scalar(data() + offset * size_of(type_.dtype), type_.dtype, value);
}

}  // namespace tremula
