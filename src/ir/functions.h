#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "ir/tensor.h"

namespace tremula {

/// The scalar functions that `Op::Elementwise` applies.
// clang-format off
enum class Fn : uint8_t {
  Copy, Convert, Bitcast, Select,
  Neg, Abs, Add, Sub, Mul, Div, Rem, Max, Min,
  Eq, Ne, Lt, Le,
  Not, And, Or, Xor, ShiftLeft, ShiftRight,
  Floor, Ceil, Round, Trunc, Sqrt, Exp, Expm1, Log, Log1p, Tanh, Erf,
  Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh, Erfc, Lgamma, Pow, Atan2,
  RandomBits, RoundStochastic, Valid,
};
// clang-format on
inline constexpr int kFnCount = static_cast<int>(Fn::Valid) + 1;

/// Which element types a function takes and gives.
enum class Signature : uint8_t {
  Any,      // all of one type
  Float,    // all of one floating-point type
  Integer,  // all of one integer type, or bool
  Compare,  // one type to bool
  Special,  // see `accepts`
};

struct FnDef {
  std::string_view name;
  int arity;
  Signature signature;
  int cost;  // roughly, vector instructions
  double (*real)(double, double) = nullptr;
  int64_t (*integer)(int64_t, int64_t) = nullptr;
};

const FnDef& definition(Fn fn);
std::optional<Fn> fn_named(std::string_view name);
/// True if its exact value is seldom a float, so that generated code may differ in the last bits.
bool is_transcendental(Fn fn);
bool accepts(Fn fn, std::span<const DType> operands, DType result);
/// The reference value. `from` is the type of the last operand but for RoundStochastic.
Scalar evaluate(Fn fn, std::span<const Scalar> operands, DType from, DType to);

// Valid(run) is `run > 0`, and marks a mask of padding. A negative run says that so many positions
// from here on are padding. A product may leave out the terms whose factor such a mask has zeroed.

/// RandomBits(key, counter) is two rounds of Chris Wellons's public-domain `lowbias32` mixer, each
/// preceded by half of the key.
inline constexpr uint32_t kMixFirst = 0x7feb352d;
inline constexpr uint32_t kMixSecond = 0x846ca68b;

/// How a reduction, scan or scatter joins two elements. Max, Min and ArgMax let NaN win.
enum class Reducer : uint8_t { Sum, Product, Max, Min, ArgMax, Replace };

std::string_view name_of(Reducer reducer);
Reducer reducer_named(std::string_view name);
Scalar identity(Reducer reducer, DType dtype);
/// True for those that round: Sum and Product.
inline bool is_arithmetic(Reducer reducer) {
  return reducer == Reducer::Sum || reducer == Reducer::Product;
}
inline bool has_joining_fn(Reducer reducer) {
  return reducer != Reducer::ArgMax && reducer != Reducer::Replace;
}
/// The function that joins two partial results; none for ArgMax and Replace.
Fn joining_fn(Reducer reducer);

}  // namespace tremula
