// float32 transcendentals in vectors. Only rare arguments go to the reference.
// The coefficients of exp, log, sin and cos are from Stephen Moshier's Cephes, those of erf from
// Eigen.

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
  Approximations approximations(e, Emitter::lanes_of(x));
  auto where = [&](Reg is_usual, const std::function<Reg()>& approximation) {
    return e.branch(
        is_usual, [&] { return Regs{approximation()}; }, [&] { return Regs{reference()}; })[0];
  };
  switch (fn) {
    case Fn::Exp: return approximations.exp(x);
    case Fn::Expm1: return approximations.expm1(x);
    case Fn::Log: return approximations.log(x);
    case Fn::Log1p: return approximations.log1p(x);
    case Fn::Tanh: return approximations.tanh(x);
    case Fn::Erf: return approximations.erf(x);
    case Fn::Sin:
    case Fn::Cos:
      return where(approximations.is_below(x, kLargestAngle),
                   [&] { return approximations.sin(x, fn == Fn::Cos); });
    case Fn::Pow:
      return where(
          e.CreateAnd(approximations.is_below(x, kInfinity), approximations.is_below(y, kInfinity)),
          [&] { return approximations.pow(x, y); });
    default: return reference();
  }
}

}  // namespace tremula
