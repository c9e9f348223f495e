#pragma once

#include <cmath>
#include <limits>
#include <memory>

#include "codegen/arithmetic.h"

namespace tremula {

/// Transcendental functions in vectors. This class has the formulas that serve both float32 and
/// float64, and its two subclasses have the polynomials and what needs more than the type's digits.
class Approximations {
 public:
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();
  static constexpr double kLargestAngle = 0x1p20;

  struct Format {
    DType real;
    DType integer;  // as wide
    int fraction_bits;
    int bias;
    // Beyond these, `exp` is zero or infinite.
    double least_exponent;
    double most_exponent;
    /// ln 2 in two parts, the first short enough that its multiples are exact.
    double ln2_high;
    double ln2_low;
    double largest_squared;
  };

  Approximations(Emitter& e, int lanes, const Format& format)
      : e_(e),
        format_(format),
        reals_(e.register_type(format.real, lanes)),
        integers_(e.register_type(format.integer, lanes)) {}
  virtual ~Approximations() = default;

  /// Only rare arguments go to the reference.
  Reg emit(Fn fn, Reg x, Reg y, const std::function<Reg()>& reference);

 protected:
  /// x = n ln 2 + rest, for a whole n.
  struct Reduced {
    Reg n;
    Reg rest;
  };
  /// x = 2^n * (1 + f), with 1 + f from sqrt(1/2) to sqrt(2).
  struct Normalized {
    Reg n;
    Reg f;
  };

  /// (exp(r) - 1 - r) / r^2, for |r| up to ln 2 / 2.
  virtual Reg exp_series(Reg r) = 0;
  /// log(1 + f) - f + small, for the `f` of a normalized number.
  virtual Reg log_series(Reg f, Reg small) = 0;
  /// (atan(x) - x) / x^3, for |x| up to tan(pi / 8).
  virtual Reg atan_series(Reg square) = 0;
  /// lgamma(2 + t) / t, for |t| up to 1/2.
  virtual Reg lgamma_series(Reg t) = 0;
  /// x times what Stirling's formula lacks of lgamma(x), for x from 8.
  virtual Reg stirling_series(Reg inverse_square) = 0;
  virtual Reg erf(Reg x) = 0;
  /// For x from 0, or NaN.
  virtual Reg positive_erfc(Reg x) = 0;
  /// For |x| up to `kLargestAngle`. The cosine is a quarter turn on.
  virtual Reg sin(Reg x, int quarter_turns) = 0;
  /// |x|^y, for a finite x and |y| below `largest_squared`.
  virtual Reg positive_pow(Reg x, Reg y) = 0;

  Reg c(double value) { return llvm::ConstantFP::get(reals_, value); }
  static Reg like(Reg x, double value) { return llvm::ConstantFP::get(x->getType(), value); }
  Reg i(int64_t value) { return llvm::ConstantInt::getSigned(integers_, value); }
  Reg add(Reg a, Reg b) { return e_.CreateFAdd(a, b); }
  Reg sub(Reg a, Reg b) { return e_.CreateFSub(a, b); }
  Reg mul(Reg a, Reg b) { return e_.CreateFMul(a, b); }
  Reg div(Reg a, Reg b) { return e_.CreateFDiv(a, b); }
  Reg mul_add(Reg a, Reg b, Reg addend) { return multiply_add(e_, a, b, addend); }
  Reg abs(Reg x) { return e_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x); }
  Reg sqrt(Reg x) { return e_.CreateUnaryIntrinsic(llvm::Intrinsic::sqrt, x); }
  Reg trunc(Reg x) { return e_.CreateUnaryIntrinsic(llvm::Intrinsic::trunc, x); }
  Reg if_below(Reg x, double limit, Reg then, Reg otherwise) {
    return e_.CreateSelect(e_.CreateFCmpOLT(x, like(x, limit)), then, otherwise);
  }
  Reg if_equal(Reg x, double value, Reg then, Reg otherwise) {
    return e_.CreateSelect(e_.CreateFCmpOEQ(x, like(x, value)), then, otherwise);
  }
  // Both let NaN through.
  Reg at_most(Reg x, double most) {
    return e_.CreateSelect(e_.CreateFCmpOLT(like(x, most), x), like(x, most), x);
  }
  Reg at_least(Reg x, double least) {
    return e_.CreateSelect(e_.CreateFCmpOGT(like(x, least), x), like(x, least), x);
  }
  /// Adding this rounds to a whole number, and leaves that in the low bits.
  Reg rounder() { return c(std::ldexp(1.5, format_.fraction_bits)); }

  Reg polynomial(Reg x, std::initializer_list<double> highest_first);
  /// For x from `least_exponent` to `most_exponent`.
  Reduced reduce(Reg x);
  /// For a positive x.
  Normalized normalize(Reg x);
  /// x * 2^n
  Reg scale(Reg x, Reg n);
  /// Turns the sine and cosine of an angle into the sine of so many quarter turns more.
  Reg turned(Reg sine, Reg cosine, Reg quarter_turns);
  Reg exp(Reg x);

  Emitter& e_;
  const Format format_;
  llvm::Type* reals_;
  llvm::Type* integers_;

 private:
  Reg bits_of(Reg x) { return e_.CreateBitCast(x, integers_); }
  Reg in_all_lanes(Reg holds);
  Reg is_below(Reg x, double limit);
  bool scales_at_once(Reg x) const;
  Reg whole_bits(Reg n);
  Reg power_of_two(Reg exponent);
  Reg small_expm1(Reg r);
  Reg expm1(Reg x);
  Reg tanh(Reg x);
  Reg log(Reg x);
  Reg log1p(Reg x);
  Reg erfc(Reg x);
  Reg sinh(Reg x);
  Reg cosh(Reg x);
  Reg asinh(Reg x);
  Reg acosh(Reg x);
  Reg atanh(Reg x);
  Reg atan2(Reg y, Reg x);
  Reg other_side(Reg x);
  Reg lgamma(Reg x);
  Reg pow(Reg x, Reg y);
  Reg single_rem(Reg x, Reg y);
};

std::unique_ptr<Approximations> float32_approximations(Emitter& e, int lanes);
std::unique_ptr<Approximations> float64_approximations(Emitter& e, int lanes);

}  // namespace tremula
