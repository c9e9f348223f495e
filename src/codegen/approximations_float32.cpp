// The coefficients of exp, log, sin, cos and atan are from Stephen Moshier's Cephes, and those of
// erf from Eigen. The others are fitted. Where float32 has too few digits, float64 does the work.

#include <numbers>

#include "codegen/approximations.h"

namespace tremula {
namespace {

class Float32Approximations : public Approximations {
 public:
  Float32Approximations(Emitter& e, int lanes)
      : Approximations(e, lanes,
                       {.real = DType::F32,
                        .integer = DType::I32,
                        .fraction_bits = 23,
                        .bias = 127,
                        .least_exponent = -104,
                        .most_exponent = 89,
                        .ln2_high = 0.693359375,
                        .ln2_low = -2.12194440e-4,
                        .largest_squared = 0x1p60}),
        doubles_(e.register_type(DType::F64, lanes)),
        longs_(e.register_type(DType::I64, lanes)) {}

 private:
  Reg exp_series(Reg r) override {
    return polynomial(r, {1.9875691500e-4, 1.3981999507e-3, 8.3334519073e-3, 4.1665795894e-2,
                          1.6666665459e-1, 5.0000001201e-1});
  }

  Reg log_series(Reg f, Reg small) override {
    Reg tail = polynomial(
        f, {7.0376836292e-2, -1.1514610310e-1, 1.1676998740e-1, -1.2420140846e-1, 1.4249322787e-1,
            -1.6668057665e-1, 2.0000714765e-1, -2.4999993993e-1, 3.3333331174e-1, -0.5});
    return mul_add(mul(f, f), tail, small);
  }

  Reg atan_series(Reg square) override {
    return polynomial(square,
                      {8.05374449538e-2, -1.38776856032e-1, 1.99777106478e-1, -3.33329491539e-1});
  }

  Reg lgamma_series(Reg t) override {
    return polynomial(t, {-0.000250562021, 0.00057025125, -0.00118748481, 0.00287886868,
                          -0.00738592088, 0.0205816254, -0.0673522941, 0.322467018, 0.422784335});
  }

  Reg stirling_series(Reg inverse_square) override {
    return polynomial(inverse_square, {-0.0027655018, 0.0833333094});
  }

  Reg erf(Reg x) override {
    Reg square = mul(x, x);
    Reg odd = polynomial(square, {0.00022905065861350646, 0.0034082910107109506,
                                  0.050955695062380861, 0.18520832239976145, 1.128379143519084});
    Reg even =
        polynomial(square, {-1.1791602954361697e-7, 0.000023547966471313185, 0.0010179625278914885,
                            0.014070470171167667, 0.11098505178285362, 0.49746925110067538, 1});
    return e_.CreateSelect(e_.CreateFCmpOGT(abs(x), c(3.7439211627767994)),
                           e_.CreateCopySign(c(1), x), div(mul(x, odd), even));
  }

  /// erfc(a) = exp(-a^2) t P(t), with t = 2 / (2 + a).
  Reg positive_erfc(Reg x) override {
    Reg a = widened(at_most(x, 11));
    Reg t = div(d(2), add(a, d(2)));
    Reg scaled =
        mul(t, polynomial(t, {0.0375983092023, -0.201819511103, 0.409231415148, -0.330831759101,
                              0.0168823382958, 0.011191215227, 0.0649678746968, 0.182827851866,
                              0.245655899409, 0.28220590315, 0.282090467108}));
    // The square's rounding error would be magnified, so it is taken back.
    Reg square = mul(a, a);
    Reg rounded = narrowed(square);
    Reg excess = sub(widened(rounded), square);
    return mul(exp(e_.CreateFNeg(rounded)), narrowed(mul_add(scaled, excess, scaled)));
  }

  Reg sin(Reg x, int quarter_turns) override {
    Reg wide = widened(x);
    Reg shifted = mul_add(wide, d(2 / std::numbers::pi), d(0x1.8p52));
    Reg n = sub(shifted, d(0x1.8p52));
    // Pi / 2 in two parts, the first short enough that its multiples are exact.
    Reg r = narrowed(
        mul_add(n, d(-6.07710050650619224932e-11), mul_add(n, d(-1.57079632673412561417), wide)));
    Reg square = mul(r, r);
    Reg sine = mul(r, polynomial(square, {-1.9515295891e-4, 8.3321608736e-3, -1.6666654611e-1, 1}));
    Reg cosine = polynomial(
        square, {2.443315711809948e-5, -1.388731625493765e-3, 4.166664568298827e-2, -0.5, 1});
    Reg turns = e_.CreateTrunc(e_.CreateBitCast(shifted, longs_), integers_);
    return turned(sine, cosine, e_.CreateAdd(turns, i(quarter_turns)));
  }

  /// The exponent is worked out in float64, since `exp` magnifies its error.
  Reg positive_pow(Reg x, Reg y) override {
    auto l = [&](int64_t value) { return llvm::ConstantInt::getSigned(longs_, value); };
    Reg bits = e_.CreateBitCast(widened(abs(x)), longs_);
    // |x| = 2^n * m, with m from sqrt(1/2) to sqrt(2), and log m = 2 atanh s.
    Reg n = e_.CreateAShr(e_.CreateSub(bits, l(0x3fe6a09e667f3bcd)), 52);
    Reg m = e_.CreateBitCast(e_.CreateSub(bits, e_.CreateShl(n, 52)), doubles_);
    Reg s = div(sub(m, d(1)), add(m, d(1)));
    Reg series =
        polynomial(mul(s, s), {2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 2. / 5, 2. / 3, 2});
    Reg log2 = mul_add(mul(s, series), d(std::numbers::log2e),
                       e_.CreateSIToFP(e_.CreateTrunc(n, integers_), doubles_));
    Reg exponent = at_least(at_most(mul(if_equal(x, 0, d(-1e200), log2), widened(y)), 200), -200);

    // In float64 to the end, so that a power which float32 can hold comes out exactly.
    Reg shifted = add(exponent, d(0x1.8p52));
    Reg r = mul(sub(exponent, sub(shifted, d(0x1.8p52))), d(std::numbers::ln2));
    Reg rest = polynomial(
        r, {1. / 362880, 1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5, 1, 1});
    Reg scaled = e_.CreateAdd(e_.CreateBitCast(rest, longs_),
                              e_.CreateShl(e_.CreateBitCast(shifted, longs_), 52));
    return narrowed(e_.CreateBitCast(scaled, doubles_));
  }

  Reg d(double value) { return llvm::ConstantFP::get(doubles_, value); }
  Reg widened(Reg x) { return e_.CreateFPExt(x, doubles_); }
  Reg narrowed(Reg x) { return e_.CreateFPTrunc(x, reals_); }

  llvm::Type* doubles_;
  llvm::Type* longs_;
};

}  // namespace

std::unique_ptr<Approximations> float32_approximations(Emitter& e, int lanes) {
  return std::make_unique<Float32Approximations>(e, lanes);
}

}  // namespace tremula
