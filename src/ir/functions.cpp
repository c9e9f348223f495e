#include "ir/functions.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "ir/error.h"

namespace tremula {
namespace {

using enum Signature;
using I = int64_t;
using U = uint64_t;  // wraps where int64_t would overflow

/// std::lgamma writes the sign to a global, which threads would share.
double log_gamma(double x) {
  int sign = 0;
  return lgamma_r(x, &sign);
}

#define REAL(expression) [](double a, [[maybe_unused]] double b) -> double { return expression; }
#define INTEGER(expression) \
  [](I a, [[maybe_unused]] I b) -> I { return static_cast<I>(expression); }

// In the order of `Fn`. No function traps: dividing an integer by zero gives zero.
const std::array kFunctions = {
    FnDef{"copy", 1, Any, 0, REAL(a), INTEGER(a)},
    FnDef{"convert", 1, Special, 1},
    FnDef{"bitcast", 1, Special, 0},
    FnDef{"select", 3, Special, 1},
    FnDef{"neg", 1, Any, 1, REAL(-a), INTEGER(-U(a))},
    FnDef{"abs", 1, Any, 1, REAL(std::abs(a)), INTEGER(a < 0 ? -U(a) : a)},
    FnDef{"add", 2, Any, 1, REAL(a + b), INTEGER(U(a) + b)},
    FnDef{"sub", 2, Any, 1, REAL(a - b), INTEGER(U(a) - b)},
    FnDef{"mul", 2, Any, 1, REAL(b* a), INTEGER(U(a) * b)},
    FnDef{"div", 2, Any, 8, REAL(a / b), INTEGER(b == 0 ? 0 : (b == -1 ? -U(a) : a / b))},
    FnDef{"rem", 2, Any, 30, REAL(std::fmod(a, b)), INTEGER(b == 0 || b == -1 ? 0 : a % b)},
    FnDef{"max", 2, Any, 2, REAL(a > b || std::isnan(a) ? a : b), INTEGER(std::max(a, b))},
    FnDef{"min", 2, Any, 2, REAL(a < b || std::isnan(a) ? a : b), INTEGER(std::min(a, b))},
    FnDef{"eq", 2, Compare, 1, REAL(a == b), INTEGER(a == b)},
    FnDef{"ne", 2, Compare, 1, REAL(a != b), INTEGER(a != b)},
    FnDef{"lt", 2, Compare, 1, REAL(a < b), INTEGER(a < b)},
    FnDef{"le", 2, Compare, 1, REAL(a <= b), INTEGER(a <= b)},
    FnDef{"not", 1, Integer, 1, nullptr, INTEGER(~a)},
    FnDef{"and", 2, Integer, 1, nullptr, INTEGER(b& a)},
    FnDef{"or", 2, Integer, 1, nullptr, INTEGER(a | b)},
    FnDef{"xor", 2, Integer, 1, nullptr, INTEGER(a ^ b)},
    FnDef{"shift_left", 2, Integer, 1, nullptr, INTEGER(U(b) < 64 ? U(a) << b : 0)},
    FnDef{"shift_right", 2, Integer, 1, nullptr, INTEGER(a >> std::min<U>(b, 63))},
    FnDef{"floor", 1, Float, 1, REAL(std::floor(a))},
    FnDef{"ceil", 1, Float, 1, REAL(std::ceil(a))},
    FnDef{"round", 1, Float, 1, REAL(std::nearbyint(a))},
    FnDef{"trunc", 1, Float, 1, REAL(std::trunc(a))},
    FnDef{"sqrt", 1, Float, 10, REAL(std::sqrt(a))},
    FnDef{"exp", 1, Float, 16, REAL(std::exp(a))},
    FnDef{"expm1", 1, Float, 24, REAL(std::expm1(a))},
    FnDef{"log", 1, Float, 28, REAL(std::log(a))},
    FnDef{"log1p", 1, Float, 36, REAL(std::log1p(a))},
    FnDef{"tanh", 1, Float, 32, REAL(std::tanh(a))},
    FnDef{"erf", 1, Float, 32, REAL(std::erf(a))},
    FnDef{"sin", 1, Float, 30, REAL(std::sin(a))},
    FnDef{"cos", 1, Float, 30, REAL(std::cos(a))},
    FnDef{"tan", 1, Float, 50, REAL(std::tan(a))},
    FnDef{"asin", 1, Float, 44, REAL(std::asin(a))},
    FnDef{"acos", 1, Float, 44, REAL(std::acos(a))},
    FnDef{"atan", 1, Float, 34, REAL(std::atan(a))},
    FnDef{"sinh", 1, Float, 36, REAL(std::sinh(a))},
    FnDef{"cosh", 1, Float, 28, REAL(std::cosh(a))},
    FnDef{"asinh", 1, Float, 56, REAL(std::asinh(a))},
    FnDef{"acosh", 1, Float, 56, REAL(std::acosh(a))},
    FnDef{"atanh", 1, Float, 48, REAL(std::atanh(a))},
    FnDef{"erfc", 1, Float, 56, REAL(std::erfc(a))},
    FnDef{"lgamma", 1, Float, 72, REAL(log_gamma(a))},
    FnDef{"pow", 2, Float, 80, REAL(std::pow(a, b))},
    FnDef{"atan2", 2, Float, 36, REAL(std::atan2(a, b))},
    FnDef{"random_bits", 2, Special, 18},
    FnDef{"round_stochastic", 2, Special, 10},
    FnDef{"valid", 1, Special, 1},
};
static_assert(std::tuple_size_v<decltype(kFunctions)> == kFnCount);

#undef REAL
#undef INTEGER

constexpr std::array<std::string_view, 6> kReducers = {"sum", "product", "max",
                                                       "min", "argmax",  "replace"};

uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 15)) * kMixSecond;
  return x ^ (x >> 16);
}

/// Rounds away from zero with a probability equal to the fraction that is cut off.
double round_stochastic(double value, uint32_t bits, DType to) {
  if (!std::isfinite(value) || value == 0) return value;
  const bool brain = to == DType::BF16;
  const int last_place = std::max(std::ilogb(value), brain ? -126 : -14) - (brain ? 7 : 10);
  const int noise_bits = brain ? 16 : 13;  // as many as float32 has more
  const double noise = std::ldexp(bits & ((1U << noise_bits) - 1), -noise_bits);
  const double units = std::floor(std::ldexp(std::abs(value), -last_place) + noise);
  return std::copysign(std::ldexp(units, last_place), value);
}

}  // namespace

const FnDef& definition(Fn fn) { return kFunctions[static_cast<int>(fn)]; }

std::optional<Fn> fn_named(std::string_view name) {
  const auto* found = std::ranges::find(kFunctions, name, &FnDef::name);
  if (found == kFunctions.end()) return std::nullopt;
  return static_cast<Fn>(found - kFunctions.begin());
}

bool accepts(Fn fn, std::span<const DType> operands, DType result) {
  const FnDef& def = definition(fn);
  if (std::ssize(operands) != def.arity) return false;
  const DType first = operands.front();
  const DType last = operands.back();
  switch (def.signature) {
    case Any: {
      const bool orders = fn == Fn::Copy || fn == Fn::Max || fn == Fn::Min;
      return first == result && last == result && (orders || result != DType::Bool);
    }
    case Float: return first == result && last == result && is_float(result);
    case Integer: {
      const bool shifts = fn == Fn::ShiftLeft || fn == Fn::ShiftRight;
      return first == result && last == result && !is_float(result) &&
             !(shifts && result == DType::Bool);
    }
    case Compare: return first == last && result == DType::Bool;
    case Special: break;
  }
  switch (fn) {
    case Fn::Bitcast:
      return size_of(first) == size_of(result) && first != DType::Bool && result != DType::Bool;
    case Fn::Select: return first == DType::Bool && operands[1] == result && last == result;
    case Fn::RandomBits: return first == DType::I64 && last == DType::I32 && result == DType::I32;
    case Fn::RoundStochastic: return first == DType::F32 && last == DType::I32 && is_half(result);
    case Fn::Valid: return first == DType::I32 && result == DType::Bool;
    default: return true;
  }
}

Scalar evaluate(Fn fn, std::span<const Scalar> operands, DType from, DType to) {
  const Scalar a = operands.front();
  const Scalar b = operands.back();
  switch (fn) {
    case Fn::Convert: return convert(a, from, to);
    case Fn::Bitcast: {
      int64_t bits = 0;
      store_scalar(&bits, from, a);
      return load_scalar(&bits, to);
    }
    case Fn::Select: return a.integer ? operands[1] : b;
    case Fn::RandomBits: {
      const uint32_t first = mix(static_cast<uint32_t>(U(b.integer) + a.integer));
      return fit({.integer = mix(first ^ static_cast<uint32_t>(a.integer >> 32))}, to);
    }
    case Fn::RoundStochastic: return fit({.real = round_stochastic(a.real, b.integer, to)}, to);
    case Fn::Valid: return {.integer = a.integer > 0};
    case Fn::Not:
      if (to == DType::Bool) return {.integer = !a.integer};
      break;
    default: break;
  }
  const FnDef& def = definition(fn);
  if (is_float(from)) return Scalar::of(def.real(a.real, b.real), to);
  return fit({.integer = def.integer(a.integer, b.integer)}, to);
}

std::string_view name_of(Reducer reducer) { return kReducers[static_cast<int>(reducer)]; }

Reducer reducer_named(std::string_view name) {
  const auto* found = std::ranges::find(kReducers, name);
  require(found != kReducers.end(), "unknown reducer '", name, "'");
  return static_cast<Reducer>(found - kReducers.begin());
}

Scalar identity(Reducer reducer, DType dtype) {
  if (reducer == Reducer::Sum) return {};
  if (reducer == Reducer::Product) return Scalar::of(1, dtype);
  const bool highest = reducer == Reducer::Min;
  if (is_float(dtype))
    return {.real = (highest ? 1 : -1) * std::numeric_limits<double>::infinity()};
  if (!is_signed(dtype)) return fit({.integer = highest ? 255 : 0}, dtype);
  const I largest = std::numeric_limits<I>::max() >> (64 - 8 * size_of(dtype));
  return {.integer = highest ? largest : -largest - 1};
}

bool is_transcendental(Fn fn) {
  using enum Fn;
  constexpr std::array kAll = {Exp,   Expm1, Log,   Log1p, Tanh,   Erf,  Sin,
                               Cos,   Tan,   Asin,  Acos,  Atan,   Sinh, Cosh,
                               Asinh, Acosh, Atanh, Erfc,  Lgamma, Pow,  Atan2};
  return std::ranges::count(kAll, fn) > 0;
}

Fn joining_fn(Reducer reducer) {
  require(has_joining_fn(reducer), name_of(reducer), " has no joining function");
  return std::array{Fn::Add, Fn::Mul, Fn::Max, Fn::Min}[static_cast<int>(reducer)];
}

}  // namespace tremula
