#include "codegen/approximations.h"

#include <llvm/IR/IntrinsicsX86.h>

#include <numbers>

namespace tremula {

Reg Approximations::polynomial(Reg x, std::initializer_list<double> highest_first) {
  constexpr size_t kLongestChain = 10;
  auto step = [&](Reg sum, Reg factor, double coefficient) {
    return sum ? mul_add(sum, factor, like(x, coefficient)) : like(x, coefficient);
  };
  const double* next = highest_first.begin();
  Reg sum = nullptr;
  // One long chain would wait at each step. The last terms stay in one, since their errors count.
  if (highest_first.size() > kLongestChain) {
    Reg square = mul(x, x);
    Reg odd = nullptr;
    for (; highest_first.end() - next >= 4; next += 2) {
      odd = step(odd, square, next[0]);
      sum = step(sum, square, next[1]);
    }
    sum = mul_add(odd, x, sum);
  }
  for (; next != highest_first.end(); ++next) sum = step(sum, x, *next);
  return sum;
}

Reg Approximations::in_all_lanes(Reg holds) {
  return Emitter::lanes_of(holds) == 1 ? holds : e_.CreateAndReduce(holds);
}

Reg Approximations::is_below(Reg x, double limit) {
  return in_all_lanes(e_.CreateFCmpOLT(abs(x), c(limit)));
}

Reg Approximations::whole_bits(Reg n) {
  return e_.CreateSub(bits_of(add(n, rounder())), bits_of(rounder()));
}

Reg Approximations::power_of_two(Reg exponent) {
  return e_.CreateBitCast(
      e_.CreateShl(e_.CreateAdd(exponent, i(format_.bias)), format_.fraction_bits), reals_);
}

bool Approximations::scales_at_once(Reg x) const {
  return e_.has_avx512 && Emitter::lanes_of(x) * size_of(format_.real) == 64;
}

/// Without an instruction for it, in two steps, since 2^n itself may be out of range.
Reg Approximations::scale(Reg x, Reg n) {
  if (const int lanes = Emitter::lanes_of(x); scales_at_once(x)) {
    constexpr int kUsualRounding = 4;
    return e_.CreateIntrinsic(format_.real == DType::F32
                                  ? llvm::Intrinsic::x86_avx512_mask_scalef_ps_512
                                  : llvm::Intrinsic::x86_avx512_mask_scalef_pd_512,
                              {},
                              {x, n, x, llvm::Constant::getAllOnesValue(e_.getIntNTy(lanes)),
                               e_.getInt32(kUsualRounding)});
  }
  Reg whole = whole_bits(n);
  // The sign goes to a bit that `power_of_two` drops.
  Reg half = e_.CreateLShr(whole, 1);
  return mul(mul(x, power_of_two(half)), power_of_two(e_.CreateSub(whole, half)));
}

Approximations::Reduced Approximations::reduce(Reg x) {
  Reg n = sub(mul_add(x, c(std::numbers::log2e), rounder()), rounder());
  return {n, mul_add(n, c(-format_.ln2_low), mul_add(n, c(-format_.ln2_high), x))};
}

Approximations::Normalized Approximations::normalize(Reg x) {
  const int digits = format_.fraction_bits;
  Reg is_tiny = e_.CreateFCmpOLT(x, c(std::ldexp(1, 1 - format_.bias)));
  Reg bits = bits_of(e_.CreateSelect(is_tiny, mul(x, c(std::ldexp(1, digits))), x));
  Reg to_one = e_.CreateSub(bits_of(c(1)), bits_of(c(std::numbers::sqrt2 / 2)));
  Reg biased = e_.CreateLShr(e_.CreateAdd(bits, to_one), digits);
  Reg scaled = e_.CreateAdd(e_.CreateSub(bits, e_.CreateShl(biased, digits)), bits_of(c(1)));
  Reg shifted = e_.CreateBitCast(e_.CreateOr(biased, bits_of(rounder())), reals_);
  Reg excess = e_.CreateSelect(is_tiny, add(rounder(), c(format_.bias + digits)),
                               add(rounder(), c(format_.bias)));
  return {sub(shifted, excess), sub(e_.CreateBitCast(scaled, reals_), c(1))};
}

Reg Approximations::turned(Reg sine, Reg cosine, Reg quarter_turns) {
  Reg size = e_.CreateSelect(e_.CreateIsNull(e_.CreateAnd(quarter_turns, 1)), sine, cosine);
  return e_.CreateSelect(e_.CreateIsNull(e_.CreateAnd(quarter_turns, 2)), size,
                         e_.CreateFNeg(size));
}

Reg Approximations::small_expm1(Reg r) { return mul_add(mul(r, r), exp_series(r), r); }

Reg Approximations::exp(Reg x) {
  Reg limited = at_most(x, format_.most_exponent);
  // The instruction leaves a zero as it is, however low the power.
  const auto [n, r] =
      reduce(scales_at_once(x) ? limited : at_least(limited, format_.least_exponent));
  // Masks bring many x that give zero, and a product that underflows takes some processors a
  // hundred cycles.
  return scale(if_below(x, format_.least_exponent, c(0), add(small_expm1(r), c(1))), n);
}

Reg Approximations::expm1(Reg x) {
  // Below -40, the result rounds to -1.
  const auto [n, r] = reduce(at_least(at_most(x, format_.most_exponent), -40));
  Reg small = small_expm1(r);
  Reg half = power_of_two(e_.CreateSub(whole_bits(n), i(1)));  // since 2^n may overflow
  Reg large = mul(mul_add(half, small, sub(half, c(0.5))), c(2));
  return if_equal(n, 0, small, large);
}

Reg Approximations::tanh(Reg x) {
  // From 20 on, the result rounds to 1.
  const auto [n, r] = reduce(mul(at_most(abs(x), 20), c(2)));
  Reg power = power_of_two(whole_bits(n));
  Reg grown = mul_add(power, small_expm1(r), sub(power, c(1)));
  return e_.CreateCopySign(div(grown, add(grown, c(2))), x);
}

Reg Approximations::log(Reg x) {
  const auto [n, f] = normalize(x);
  Reg result = mul_add(n, c(format_.ln2_high), add(f, log_series(f, mul(n, c(format_.ln2_low)))));
  result = if_equal(x, 0, c(-kInfinity), if_equal(x, kInfinity, x, result));
  return e_.CreateSelect(e_.CreateFCmpULT(x, c(0)), llvm::ConstantFP::getNaN(reals_), result);
}

Reg Approximations::log1p(Reg x) {
  Reg sum = add(x, c(1));
  Reg correction = div(sub(x, sub(sum, c(1))), sum);
  // The correction is NaN just where the logarithm is infinite.
  correction = e_.CreateSelect(e_.CreateFCmpORD(correction, correction), correction, c(0));
  return e_.CreateCopySign(add(log(sum), correction), x);
}

Reg Approximations::erfc(Reg x) {
  Reg tail = positive_erfc(abs(x));
  return if_below(x, 0, sub(c(2), tail), tail);
}

/// For an |x| whose exponential is finite.
Reg Approximations::sinh(Reg x) {
  Reg grown = expm1(abs(x));
  return e_.CreateCopySign(mul(add(grown, div(grown, add(grown, c(1)))), c(0.5)), x);
}

Reg Approximations::cosh(Reg x) {
  Reg grown = exp(abs(x));
  return mul(add(grown, div(c(1), grown)), c(0.5));
}

/// For |x| below `largest_squared`.
Reg Approximations::asinh(Reg x) {
  Reg square = mul(x, x);
  Reg rest = div(square, add(sqrt(add(square, c(1))), c(1)));
  return e_.CreateCopySign(log1p(add(abs(x), rest)), x);
}

Reg Approximations::acosh(Reg x) {
  Reg above = sub(x, c(1));
  return log1p(mul_add(sqrt(above), sqrt(add(x, c(1))), above));
}

Reg Approximations::atanh(Reg x) {
  Reg ratio = div(mul(abs(x), c(2)), sub(c(1), abs(x)));
  return e_.CreateCopySign(mul(log1p(ratio), c(0.5)), x);
}

/// For |x| and |y| below `largest_squared`, or NaN.
Reg Approximations::atan2(Reg y, Reg x) {
  Reg a = abs(y);
  Reg b = abs(x);
  // It turns back by a right angle or half of one, to within 22.5 degrees of the axis.
  Reg is_steep = e_.CreateFCmpOGT(a, mul(b, c(std::numbers::sqrt2 + 1)));
  Reg is_slanted = e_.CreateFCmpOGT(a, mul(b, c(std::numbers::sqrt2 - 1)));
  auto pick = [&](Reg steep, Reg slanted, Reg flat) {
    return e_.CreateSelect(is_steep, steep, e_.CreateSelect(is_slanted, slanted, flat));
  };
  Reg run = pick(a, add(a, b), if_equal(b, 0, c(1), b));
  Reg slope = div(pick(e_.CreateFNeg(b), sub(a, b), a), run);
  Reg square = mul(slope, slope);
  Reg angle = add(mul_add(mul(slope, square), atan_series(square), slope),
                  pick(c(std::numbers::pi / 2), c(std::numbers::pi / 4), c(0)));
  Reg is_left = e_.CreateIsNeg(bits_of(x));
  return e_.CreateCopySign(e_.CreateSelect(is_left, sub(c(std::numbers::pi), angle), angle), y);
}

/// Of a right triangle whose longest is 1.
Reg Approximations::other_side(Reg x) { return sqrt(mul(sub(c(1), x), add(c(1), x))); }

/// For x from 0, or NaN. Below 8, gamma(x + 1) = x gamma(x) leads to within 1/2 of 2.
Reg Approximations::lgamma(Reg x) {
  constexpr int kStirling = 8;
  constexpr double kHalfLogOfTwoPi = 0.9189385332046727418;
  Reg nearest = sub(add(x, rounder()), rounder());
  Reg t = sub(x, nearest);
  Reg factors = if_equal(nearest, 0, mul_add(x, x, x), if_equal(nearest, 1, x, c(1)));
  for (int k = 1; k <= kStirling - 2; ++k)
    factors = if_below(nearest, k + 2, factors, mul(factors, sub(x, c(k))));
  Reg logarithm = log(if_below(x, kStirling, factors, x));
  Reg near =
      mul_add(t, lgamma_series(t), if_below(nearest, 2, e_.CreateFNeg(logarithm), logarithm));
  Reg inverse = div(c(1), at_most(x, std::sqrt(format_.largest_squared)));
  Reg rest = mul_add(inverse, stirling_series(mul(inverse, inverse)), c(kHalfLogOfTwoPi - 0.5));
  return if_below(x, kStirling, near, mul_add(sub(x, c(0.5)), sub(logarithm, c(1)), rest));
}

Reg Approximations::pow(Reg x, Reg y) {
  Reg size = positive_pow(x, y);
  auto is_whole = [&](Reg v) { return e_.CreateFCmpOEQ(trunc(v), v); };
  Reg is_odd = e_.CreateAnd(is_whole(y), e_.CreateNot(is_whole(mul(y, c(0.5)))));
  Reg is_complex = e_.CreateAnd(e_.CreateFCmpOLT(x, c(0)), e_.CreateNot(is_whole(y)));
  return e_.CreateSelect(is_complex, llvm::ConstantFP::getNaN(reals_),
                         e_.CreateSelect(is_odd, e_.CreateCopySign(size, x), size));
}

/// For float32, a finite y and a quotient below 2^23, with which float64 is exact.
Reg Approximations::single_rem(Reg x, Reg y) {
  llvm::Type* doubles = e_.register_type(DType::F64, Emitter::lanes_of(x));
  Reg a = e_.CreateFPExt(x, doubles);
  Reg b = e_.CreateFPExt(y, doubles);
  return e_.CreateCopySign(e_.CreateFPTrunc(sub(a, mul(trunc(div(a, b)), b)), reals_), x);
}

Reg Approximations::emit(Fn fn, Reg x, Reg y, const std::function<Reg()>& reference) {
  auto where = [&](Reg is_usual, const std::function<Reg()>& approximation) {
    return e_.branch(
        is_usual, [&] { return Regs{approximation()}; }, [&] { return Regs{reference()}; })[0];
  };
  const double large = format_.largest_squared;
  const double finite_exponent = format_.most_exponent - 2;
  switch (fn) {
    case Fn::Exp: return exp(x);
    case Fn::Expm1: return e_.CreateCopySign(expm1(x), x);
    case Fn::Log: return log(x);
    case Fn::Log1p: return log1p(x);
    case Fn::Tanh: return tanh(x);
    case Fn::Erf: return erf(x);
    case Fn::Erfc: return erfc(x);
    case Fn::Asin: return atan2(x, other_side(x));
    case Fn::Acos: return atan2(other_side(x), x);
    case Fn::Atan: return atan2(at_least(at_most(x, large), -large), c(1));
    case Fn::Atanh: return atanh(x);
    case Fn::Sin: return where(is_below(x, kLargestAngle), [&] { return sin(x, 0); });
    case Fn::Cos: return where(is_below(x, kLargestAngle), [&] { return sin(x, 1); });
    case Fn::Tan:
      return where(is_below(x, kLargestAngle), [&] { return div(sin(x, 0), sin(x, 1)); });
    case Fn::Sinh: return where(is_below(x, finite_exponent), [&] { return sinh(x); });
    case Fn::Cosh: return where(is_below(x, finite_exponent), [&] { return cosh(x); });
    case Fn::Asinh: return where(is_below(x, large), [&] { return asinh(x); });
    case Fn::Acosh: return where(is_below(x, large), [&] { return acosh(x); });
    case Fn::Lgamma:
      return where(in_all_lanes(e_.CreateFCmpUGE(x, c(0))), [&] { return lgamma(x); });
    case Fn::Atan2:
      return where(e_.CreateAnd(is_below(x, large), is_below(y, large)),
                   [&] { return atan2(x, y); });
    case Fn::Pow:
      return where(e_.CreateAnd(is_below(x, kInfinity), is_below(y, large)),
                   [&] { return pow(x, y); });
    case Fn::Rem:
      if (format_.real != DType::F32) return reference();
      return where(e_.CreateAnd(is_below(y, kInfinity), is_below(div(x, y), 0x1p23)),
                   [&] { return single_rem(x, y); });
    default: return reference();
  }
}

}  // namespace tremula
