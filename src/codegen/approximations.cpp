// float32 transcendentals in vectors. Only rare arguments go to the reference.
// The coefficients of exp, log, sin, cos and atan are from Stephen Moshier's Cephes, and those of
// erf from Eigen. Those of erfc are a least-squares fit.

#include <llvm/IR/IntrinsicsX86.h>

#include <limits>
#include <numbers>

#include "codegen/arithmetic.h"

namespace tremula {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// ln 2 in two parts, the first short enough that its multiples are exact.
constexpr double kLn2High = 0.693359375;
constexpr double kLn2Low = -2.12194440e-4;
constexpr double kLargestAngle = 0x1p20;
constexpr double kLargestExponent = 87;
constexpr double kLargestSquared = 0x1p60;

class Approximations {
 public:
  Approximations(Emitter& e, int lanes)
      : e_(e),
        floats_(e.register_type(DType::F32, lanes)),
        integers_(e.register_type(DType::I32, lanes)),
        doubles_(e.register_type(DType::F64, lanes)),
        longs_(e.register_type(DType::I64, lanes)) {}

  Reg exp(Reg x) {
    const Reduced reduced = reduce(x);
    // Masks bring many such x, and a product that underflows takes some processors a hundred
    // cycles.
    Reg vanishes = e_.CreateFCmpOLT(x, c(-104));
    return scale(e_.CreateSelect(vanishes, c(0), e_.CreateFAdd(reduced.expm1, c(1))), reduced.n);
  }

  Reg expm1(Reg x) {
    const Reduced reduced = reduce(x);
    Reg large = e_.CreateFSub(scale(e_.CreateFAdd(reduced.expm1, c(1)), reduced.n), c(1));
    return e_.CreateSelect(e_.CreateFCmpOEQ(reduced.n, c(0)), reduced.expm1, large);
  }

  Reg tanh(Reg x) {
    // From 10 on, the result rounds to 1.
    Reg grown = expm1(e_.CreateFMul(at_most(abs(x), 10), c(2)));
    return e_.CreateCopySign(e_.CreateFDiv(grown, e_.CreateFAdd(grown, c(2))), x);
  }

  Reg log(Reg x) {
    Reg tiny = e_.CreateFCmpOLT(x, c(0x1p-126));
    Reg bits = e_.CreateBitCast(e_.CreateSelect(tiny, e_.CreateFMul(x, c(0x1p24)), x), integers_);
    // x = 2^n * (1 + f), with 1 + f from sqrt(1/2) to sqrt(2).
    Reg exponent = e_.CreateAShr(e_.CreateSub(bits, i(0x3f3504f3)), 23);
    Reg f = e_.CreateFSub(e_.CreateBitCast(e_.CreateSub(bits, e_.CreateShl(exponent, 23)), floats_),
                          c(1));
    Reg n = e_.CreateFSub(e_.CreateSIToFP(exponent, floats_), e_.CreateSelect(tiny, c(24), c(0)));
    Reg tail = polynomial(
        f, {7.0376836292e-2, -1.1514610310e-1, 1.1676998740e-1, -1.2420140846e-1, 1.4249322787e-1,
            -1.6668057665e-1, 2.0000714765e-1, -2.4999993993e-1, 3.3333331174e-1, -0.5});
    Reg small = multiply_add(e_, e_.CreateFMul(f, f), tail, e_.CreateFMul(n, c(kLn2Low)));
    Reg result = multiply_add(e_, n, c(kLn2High), e_.CreateFAdd(f, small));
    result = e_.CreateSelect(e_.CreateFCmpOEQ(x, c(kInfinity)), x, result);
    result = e_.CreateSelect(e_.CreateFCmpOEQ(x, c(0)), c(-kInfinity), result);
    return e_.CreateSelect(e_.CreateFCmpULT(x, c(0)), llvm::ConstantFP::getNaN(floats_), result);
  }

  Reg log1p(Reg x) {
    Reg sum = e_.CreateFAdd(x, c(1));
    Reg correction = e_.CreateFDiv(e_.CreateFSub(x, e_.CreateFSub(sum, c(1))), sum);
    // The correction is NaN just where the logarithm is infinite.
    return e_.CreateFAdd(
        log(sum), e_.CreateSelect(e_.CreateFCmpORD(correction, correction), correction, c(0)));
  }

  Reg erf(Reg x) {
    Reg square = e_.CreateFMul(x, x);
    Reg odd = polynomial(square, {0.00022905065861350646, 0.0034082910107109506,
                                  0.050955695062380861, 0.18520832239976145, 1.128379143519084});
    Reg even =
        polynomial(square, {-1.1791602954361697e-7, 0.000023547966471313185, 0.0010179625278914885,
                            0.014070470171167667, 0.11098505178285362, 0.49746925110067538, 1});
    return e_.CreateSelect(e_.CreateFCmpOGT(abs(x), c(3.7439211627767994)),
                           e_.CreateCopySign(c(1), x), e_.CreateFDiv(e_.CreateFMul(x, odd), even));
  }

  /// erfc(a) = exp(-a^2) t P(t), with t = 2 / (2 + a).
  Reg erfc(Reg x) {
    Reg a = e_.CreateFPExt(at_most(abs(x), 11), doubles_);
    Reg t = e_.CreateFDiv(d(2), e_.CreateFAdd(a, d(2)));
    Reg scaled = e_.CreateFMul(
        t, polynomial(t, {0.0375983092023, -0.201819511103, 0.409231415148, -0.330831759101,
                          0.0168823382958, 0.011191215227, 0.0649678746968, 0.182827851866,
                          0.245655899409, 0.28220590315, 0.282090467108}));
    // The square's rounding error would be magnified, so it is taken back.
    Reg square = e_.CreateFMul(a, a);
    Reg rounded = e_.CreateFPTrunc(square, floats_);
    Reg excess = e_.CreateFSub(e_.CreateFPExt(rounded, doubles_), square);
    Reg tail = e_.CreateFMul(exp(e_.CreateFNeg(rounded)),
                             e_.CreateFPTrunc(multiply_add(e_, scaled, excess, scaled), floats_));
    return e_.CreateSelect(e_.CreateFCmpOLT(x, c(0)), e_.CreateFSub(c(2), tail), tail);
  }

  /// For |x| below `kLargestExponent`.
  Reg sinh(Reg x) {
    Reg grown = expm1(abs(x));
    Reg twice = e_.CreateFAdd(grown, e_.CreateFDiv(grown, e_.CreateFAdd(grown, c(1))));
    return e_.CreateCopySign(e_.CreateFMul(twice, c(0.5)), x);
  }

  Reg cosh(Reg x) {
    Reg grown = exp(abs(x));
    return e_.CreateFMul(e_.CreateFAdd(grown, e_.CreateFDiv(c(1), grown)), c(0.5));
  }

  /// For |x| below `kLargestSquared`.
  Reg asinh(Reg x) {
    Reg square = e_.CreateFMul(x, x);
    Reg rest = e_.CreateFDiv(square, e_.CreateFAdd(sqrt(e_.CreateFAdd(square, c(1))), c(1)));
    return e_.CreateCopySign(log1p(e_.CreateFAdd(abs(x), rest)), x);
  }

  Reg acosh(Reg x) {
    Reg above = e_.CreateFSub(x, c(1));
    return log1p(multiply_add(e_, sqrt(above), sqrt(e_.CreateFAdd(x, c(1))), above));
  }

  Reg atanh(Reg x) {
    Reg ratio = e_.CreateFDiv(e_.CreateFMul(abs(x), c(2)), e_.CreateFSub(c(1), abs(x)));
    return e_.CreateCopySign(e_.CreateFMul(log1p(ratio), c(0.5)), x);
  }

  /// For |x| and |y| below `kLargestSquared`, or NaN.
  Reg atan2(Reg y, Reg x) {
    Reg a = abs(y);
    Reg b = abs(x);
    // It turns back by a right angle or half of one, to within 22.5 degrees of the axis.
    Reg is_steep = e_.CreateFCmpOGT(a, e_.CreateFMul(b, c(std::numbers::sqrt2 + 1)));
    Reg is_slanted = e_.CreateFCmpOGT(a, e_.CreateFMul(b, c(std::numbers::sqrt2 - 1)));
    auto pick = [&](Reg steep, Reg slanted, Reg flat) {
      return e_.CreateSelect(is_steep, steep, e_.CreateSelect(is_slanted, slanted, flat));
    };
    Reg run = pick(a, e_.CreateFAdd(a, b), e_.CreateSelect(e_.CreateFCmpOEQ(b, c(0)), c(1), b));
    Reg slope = e_.CreateFDiv(pick(e_.CreateFNeg(b), e_.CreateFSub(a, b), a), run);
    Reg square = e_.CreateFMul(slope, slope);
    Reg tail = polynomial(
        square, {8.05374449538e-2, -1.38776856032e-1, 1.99777106478e-1, -3.33329491539e-1});
    Reg angle = e_.CreateFAdd(multiply_add(e_, e_.CreateFMul(slope, square), tail, slope),
                              pick(c(std::numbers::pi / 2), c(std::numbers::pi / 4), c(0)));
    Reg is_left = e_.CreateIsNeg(e_.CreateBitCast(x, integers_));
    return e_.CreateCopySign(
        e_.CreateSelect(is_left, e_.CreateFSub(c(std::numbers::pi), angle), angle), y);
  }

  Reg atan(Reg x) { return atan2(at_least(at_most(x, kLargestSquared), -kLargestSquared), c(1)); }
  Reg asin(Reg x) { return atan2(x, other_side(x)); }
  Reg acos(Reg x) { return atan2(other_side(x), x); }

  /// For a finite y and a quotient below 2^23, with which float64 is exact.
  Reg rem(Reg x, Reg y) {
    Reg a = e_.CreateFPExt(x, doubles_);
    Reg b = e_.CreateFPExt(y, doubles_);
    Reg times = e_.CreateUnaryIntrinsic(llvm::Intrinsic::trunc, e_.CreateFDiv(a, b));
    return e_.CreateCopySign(e_.CreateFPTrunc(e_.CreateFSub(a, e_.CreateFMul(times, b)), floats_),
                             x);
  }

  /// For |x| up to `kLargestAngle`. The cosine is a quarter turn on.
  Reg sin(Reg x, int quarter_turns) {
    Reg wide = e_.CreateFPExt(x, doubles_);
    Reg shifted = multiply_add(e_, wide, d(2 / std::numbers::pi), d(0x1.8p52));
    Reg n = e_.CreateFSub(shifted, d(0x1.8p52));
    // Pi / 2 in two parts, the first short enough that its multiples are exact.
    Reg r = e_.CreateFPTrunc(multiply_add(e_, n, d(-6.07710050650619224932e-11),
                                          multiply_add(e_, n, d(-1.57079632673412561417), wide)),
                             floats_);
    Reg quadrant = e_.CreateAdd(e_.CreateTrunc(e_.CreateBitCast(shifted, longs_), integers_),
                                i(quarter_turns));
    Reg square = e_.CreateFMul(r, r);
    Reg sine = e_.CreateFMul(
        r, polynomial(square, {-1.9515295891e-4, 8.3321608736e-3, -1.6666654611e-1, 1}));
    Reg cosine = polynomial(
        square, {2.443315711809948e-5, -1.388731625493765e-3, 4.166664568298827e-2, -0.5, 1});
    Reg size = e_.CreateSelect(e_.CreateIsNull(e_.CreateAnd(quadrant, 1)), sine, cosine);
    return e_.CreateSelect(e_.CreateIsNull(e_.CreateAnd(quadrant, 2)), size, e_.CreateFNeg(size));
  }

  /// For finite x and y. The exponent is worked out in float64, since `exp` magnifies its error.
  Reg pow(Reg x, Reg y) {
    auto l = [&](int64_t value) { return llvm::ConstantInt::getSigned(longs_, value); };
    Reg bits = e_.CreateBitCast(e_.CreateFPExt(abs(x), doubles_), longs_);
    // |x| = 2^n * m, with m from sqrt(1/2) to sqrt(2), and log m = 2 atanh s.
    Reg n = e_.CreateAShr(e_.CreateSub(bits, l(0x3fe6a09e667f3bcd)), 52);
    Reg m = e_.CreateBitCast(e_.CreateSub(bits, e_.CreateShl(n, 52)), doubles_);
    Reg s = e_.CreateFDiv(e_.CreateFSub(m, d(1)), e_.CreateFAdd(m, d(1)));
    Reg series = polynomial(e_.CreateFMul(s, s),
                            {2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 2. / 5, 2. / 3, 2});
    Reg log2 = multiply_add(e_, e_.CreateFMul(s, series), d(std::numbers::log2e),
                            e_.CreateSIToFP(e_.CreateTrunc(n, integers_), doubles_));
    log2 = e_.CreateSelect(e_.CreateFCmpOEQ(x, c(0)), d(-1e200), log2);
    Reg exponent = at_least(at_most(e_.CreateFMul(log2, e_.CreateFPExt(y, doubles_)), 200), -200);

    // In float64 to the end, so that a power which float32 can hold comes out exactly.
    Reg shifted = e_.CreateFAdd(exponent, d(0x1.8p52));
    Reg r = e_.CreateFMul(e_.CreateFSub(exponent, e_.CreateFSub(shifted, d(0x1.8p52))),
                          d(std::numbers::ln2));
    Reg rest = polynomial(
        r, {1. / 362880, 1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5, 1, 1});
    Reg scaled = e_.CreateAdd(e_.CreateBitCast(rest, longs_),
                              e_.CreateShl(e_.CreateBitCast(shifted, longs_), 52));
    Reg size = e_.CreateFPTrunc(e_.CreateBitCast(scaled, doubles_), floats_);

    auto is_whole = [&](Reg v) {
      return e_.CreateFCmpOEQ(e_.CreateUnaryIntrinsic(llvm::Intrinsic::trunc, v), v);
    };
    Reg is_odd = e_.CreateAnd(is_whole(y), e_.CreateNot(is_whole(e_.CreateFMul(y, c(0.5)))));
    Reg is_complex = e_.CreateAnd(e_.CreateFCmpOLT(x, c(0)), e_.CreateNot(is_whole(y)));
    return e_.CreateSelect(is_complex, llvm::ConstantFP::getNaN(floats_),
                           e_.CreateSelect(is_odd, e_.CreateCopySign(size, x), size));
  }

  /// Whether that is so in all lanes.
  Reg is_below(Reg x, double limit) {
    Reg each = e_.CreateFCmpOLT(abs(x), c(limit));
    return Emitter::lanes_of(x) == 1 ? each : e_.CreateAndReduce(each);
  }

 private:
  /// exp(x) = 2^n * (1 + expm1)
  struct Reduced {
    Reg n;
    Reg expm1;
  };

  Reg c(double value) { return llvm::ConstantFP::get(floats_, value); }
  Reg d(double value) { return llvm::ConstantFP::get(doubles_, value); }
  static Reg like(Reg x, double value) { return llvm::ConstantFP::get(x->getType(), value); }
  Reg i(int64_t value) { return llvm::ConstantInt::getSigned(integers_, value); }
  Reg abs(Reg x) { return e_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x); }
  Reg sqrt(Reg x) { return e_.CreateUnaryIntrinsic(llvm::Intrinsic::sqrt, x); }
  /// Of a right triangle whose longest is 1.
  Reg other_side(Reg x) {
    return sqrt(e_.CreateFMul(e_.CreateFSub(c(1), x), e_.CreateFAdd(c(1), x)));
  }
  // Both let NaN through.
  Reg at_most(Reg x, double most) {
    return e_.CreateSelect(e_.CreateFCmpOLT(like(x, most), x), like(x, most), x);
  }
  Reg at_least(Reg x, double least) {
    return e_.CreateSelect(e_.CreateFCmpOGT(like(x, least), x), like(x, least), x);
  }

  Reg polynomial(Reg x, std::initializer_list<double> highest_first) {
    Reg sum = nullptr;
    for (double coefficient : highest_first)
      sum = sum ? multiply_add(e_, sum, x, like(x, coefficient)) : like(x, coefficient);
    return sum;
  }

  Reduced reduce(Reg x) {
    x = at_least(at_most(x, 89), -104);  // beyond these, the result is infinite or zero
    // Adding 1.5 * 2^23 rounds to an integer.
    Reg shifted = multiply_add(e_, x, c(1.44269504088896341), c(0x1.8p23));
    Reg n = e_.CreateFSub(shifted, c(0x1.8p23));
    Reg r = multiply_add(e_, n, c(-kLn2Low), multiply_add(e_, n, c(-kLn2High), x));
    Reg tail = polynomial(r, {1.9875691500e-4, 1.3981999507e-3, 8.3334519073e-3, 4.1665795894e-2,
                              1.6666665459e-1, 5.0000001201e-1});
    return {n, multiply_add(e_, e_.CreateFMul(r, r), tail, r)};
  }

  /// x * 2^n. Without an instruction for it, in two steps, since 2^n itself may be out of range.
  Reg scale(Reg x, Reg whole) {
    if (e_.has_avx512 && Emitter::lanes_of(x) == 16) {
      constexpr int kUsualRounding = 4;
      return e_.CreateIntrinsic(llvm::Intrinsic::x86_avx512_mask_scalef_ps_512, {},
                                {x, whole, x, e_.getInt16(0xffff), e_.getInt32(kUsualRounding)});
    }
    // Adding 1.5 * 2^23 leaves a whole number in the low bits.
    Reg n =
        e_.CreateSub(e_.CreateBitCast(e_.CreateFAdd(whole, c(0x1.8p23)), integers_), i(0x4b400000));
    auto power = [&](Reg k) {
      return e_.CreateBitCast(e_.CreateShl(e_.CreateAdd(k, i(127)), 23), floats_);
    };
    Reg half = e_.CreateAShr(n, 1);
    return e_.CreateFMul(e_.CreateFMul(x, power(half)), power(e_.CreateSub(n, half)));
  }

  Emitter& e_;
  llvm::Type* floats_;
  llvm::Type* integers_;
  llvm::Type* doubles_;
  llvm::Type* longs_;
};

}  // namespace

Reg emit_approximation(Emitter& e, Fn fn, Reg x, Reg y, const std::function<Reg()>& reference) {
  Approximations a(e, Emitter::lanes_of(x));
  auto where = [&](Reg is_usual, const std::function<Reg()>& approximation) {
    return e.branch(
        is_usual, [&] { return Regs{approximation()}; }, [&] { return Regs{reference()}; })[0];
  };
  auto both_below = [&](Reg p, Reg q, double limit) {
    return e.CreateAnd(a.is_below(p, limit), a.is_below(q, limit));
  };
  switch (fn) {
    case Fn::Exp: return a.exp(x);
    case Fn::Expm1: return a.expm1(x);
    case Fn::Log: return a.log(x);
    case Fn::Log1p: return a.log1p(x);
    case Fn::Tanh: return a.tanh(x);
    case Fn::Erf: return a.erf(x);
    case Fn::Erfc: return a.erfc(x);
    case Fn::Asin: return a.asin(x);
    case Fn::Acos: return a.acos(x);
    case Fn::Atan: return a.atan(x);
    case Fn::Atanh: return a.atanh(x);
    case Fn::Sin: return where(a.is_below(x, kLargestAngle), [&] { return a.sin(x, 0); });
    case Fn::Cos: return where(a.is_below(x, kLargestAngle), [&] { return a.sin(x, 1); });
    case Fn::Tan:
      return where(a.is_below(x, kLargestAngle),
                   [&] { return e.CreateFDiv(a.sin(x, 0), a.sin(x, 1)); });
    case Fn::Sinh: return where(a.is_below(x, kLargestExponent), [&] { return a.sinh(x); });
    case Fn::Cosh: return where(a.is_below(x, kLargestExponent), [&] { return a.cosh(x); });
    case Fn::Asinh: return where(a.is_below(x, kLargestSquared), [&] { return a.asinh(x); });
    case Fn::Acosh: return where(a.is_below(x, kLargestSquared), [&] { return a.acosh(x); });
    case Fn::Atan2: return where(both_below(x, y, kLargestSquared), [&] { return a.atan2(x, y); });
    case Fn::Pow: return where(both_below(x, y, kInfinity), [&] { return a.pow(x, y); });
    case Fn::Rem:
      return where(e.CreateAnd(a.is_below(y, kInfinity), a.is_below(e.CreateFDiv(x, y), 0x1p23)),
                   [&] { return a.rem(x, y); });
    default: return reference();
  }
}

}  // namespace tremula
