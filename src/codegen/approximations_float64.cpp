// Each polynomial interpolates its function at Chebyshev's points. Where float64 has too few
// digits, a number is the sum of two.

#include <numbers>

#include "codegen/approximations.h"

namespace tremula {
namespace {

class Float64Approximations : public Approximations {
 public:
  Float64Approximations(Emitter& e, int lanes)
      : Approximations(e, lanes,
                       {.real = DType::F64,
                        .integer = DType::I64,
                        .fraction_bits = 52,
                        .bias = 1023,
                        .least_exponent = -746,
                        .most_exponent = 710,
                        .ln2_high = 0x1.62e42feep-1,
                        .ln2_low = 0x1.a39ef35793c76p-33,
                        .largest_squared = 0x1p500}) {}

 private:
  /// A rounded result, and what it lacks.
  struct Pair {
    Reg high;
    Reg low;
  };

  /// For |a| no less than |b|, or zero.
  Pair exact_sum(Reg a, Reg b) {
    Reg high = add(a, b);
    return {high, add(sub(a, high), b)};
  }

  /// By halves, whose products are exact, since not every processor has a fused multiply-add.
  Pair exact_product(Reg a, Reg b) {
    auto halves = [&](Reg x) {
      Reg bits = e_.CreateAnd(e_.CreateBitCast(x, integers_), i(-(int64_t{1} << 27)));
      Reg high = e_.CreateBitCast(bits, reals_);
      return Pair{high, sub(x, high)};
    };
    const Pair p = halves(a);
    const Pair q = halves(b);
    Reg high = mul(a, b);
    Reg low = mul_add(p.low, q.high, mul_add(p.high, q.high, e_.CreateFNeg(high)));
    return {high, mul_add(a, q.low, low)};
  }

  Reg exp_series(Reg r) override {
    return polynomial(r, {2.09147553258932e-09, 2.5105312729622103e-08, 2.755727347871858e-07,
                          2.755725517000089e-06, 2.480158732567746e-05, 0.0001984126987500228,
                          0.0013888888888883711, 0.008333333333326084, 0.04166666666666667,
                          0.1666666666666667, 0.5});
  }

  /// log(1 + f) = 2 atanh s, and 2 s = f - f^2 / 2 + s f^2 / 2.
  Reg log_series(Reg f, Reg small) override {
    Reg s = div(f, add(f, c(2)));
    Reg square = mul(s, s);
    Reg tail = polynomial(
        square, {0.14617807153417325, 0.15331611722055008, 0.1818289243253687, 0.22222211089379496,
                 0.28571428626253836, 0.3999999999989889, 0.666666666666667});
    Reg half = mul(mul(f, f), c(0.5));
    return sub(mul_add(s, mul_add(square, tail, half), small), half);
  }

  Reg atan_series(Reg square) override {
    return polynomial(square, {-0.019162068915902577, 0.03921955253255129, -0.05085030492810941,
                               0.058580687568615106, -0.06664502215671447, 0.07692182535116648,
                               -0.09090904549884611, 0.11111111014561013, -0.14285714284657894,
                               0.1999999999999548, -0.3333333333333333});
  }

  Reg lgamma_series(Reg t) override {
    return polynomial(
        t, {-1.3219945666117874e-07, 2.78740805211359e-07, -4.3252393445604814e-07,
            9.200527894968101e-07, -2.0439048107029907e-06, 4.38470440459836e-06,
            -9.438715099211532e-06, 2.0505590755833454e-05, -4.49263133791557e-05,
            9.945767355819498e-05, -0.00022315475400520507, 0.0005096695154115458,
            -0.0011927539118428156, 0.002890510331034267, -0.0073855510286719986,
            0.02058080842778038, -0.0673523010531981, 0.32246703342411326, 0.42278433509846713});
  }

  Reg stirling_series(Reg inverse_square) override {
    return polynomial(inverse_square,
                      {-0.001652600445544065, 0.0008372834512064689, -0.0005952025951802608,
                       0.0007936506649488251, -0.002777777777606244, 0.0833333333333333});
  }

  Reg erf(Reg x) override {
    Reg tail = polynomial(
        mul(x, x),
        {5.957176147748911e-11, -1.1372848856791674e-09, 1.4659775274047436e-08,
         -1.6350312701054695e-07, 1.6461000484121368e-06, -1.4925595266831182e-05,
         0.0001205533111164271, -0.000854832698083379, 0.0052239776248180145, -0.026866170645076792,
         0.11283791670954879, -0.3761263890318375, 0.1283791670955126});
    // From 6 on, the result rounds to 1. The square's rounding error is too small to show.
    Reg a = at_most(abs(x), 6);
    Reg far = sub(c(1), mul(exp(e_.CreateFNeg(mul(a, a))), scaled_erfc(a)));
    return if_below(a, 1, mul_add(x, tail, x), e_.CreateCopySign(far, x));
  }

  /// exp(a^2) erfc(a) = (1 + P(u)) / (1 + 2 a), with u = (a - 4) / (a + 4), for a up to 28.
  Reg scaled_erfc(Reg a) {
    Reg tail =
        polynomial(div(sub(a, c(4)), add(a, c(4))),
                   {-1.8206098680308682e-09, -1.3670989863347383e-08, -7.71541861441783e-09,
                    1.1534943745754157e-07,  6.270727157198311e-08,   -8.351619688696847e-07,
                    3.0135049944875397e-07,  5.7178872846321855e-06,  -1.1224789135154701e-05,
                    -2.4403169244974074e-05, 0.000150622243948303,    -0.00019925550755614952,
                    -0.00075777334141333,    0.005031969755895426,    -0.016197734059115006,
                    0.03716751556249286,     -0.06633036581152939,    0.09373283499679412,
                    -0.10103906603635213,    0.06809705425473732,     0.01537965210262074,
                    -0.1396211168405629,     0.2329951186255525});
    return div(add(tail, c(1)), mul_add(a, c(2), c(1)));
  }

  Reg positive_erfc(Reg x) override {
    Reg a = at_most(x, 28);
    Reg scaled = scaled_erfc(a);
    // The square's rounding error would be magnified, so it is taken back.
    const Pair square = exact_product(a, a);
    return mul(exp(e_.CreateFNeg(square.high)), mul_add(e_.CreateFNeg(scaled), square.low, scaled));
  }

  Reg sin(Reg x, int quarter_turns) override {
    Reg shifted = mul_add(x, c(2 / std::numbers::pi), rounder());
    Reg n = sub(shifted, rounder());
    // Pi / 2 in four parts, of which three are short enough that their multiples are exact.
    const Pair rest = exact_sum(mul_add(n, c(-0x1.921fb544p0), x), mul(n, c(-0x1.0b4611a6p-34)));
    Reg r = add(rest.high, mul_add(n, c(-0x1.3198a2ep-69), rest.low));
    r = if_equal(n, 0, x, mul_add(n, c(-0x1.b839a252049c1p-104), r));
    Reg square = mul(r, r);
    Reg tail =
        polynomial(square, {-7.586636882825159e-13, 1.6058530596645953e-10, -2.50521062259944e-08,
                            2.755731921932058e-06, -0.0001984126984126504, 0.008333333333333331,
                            -0.16666666666666666});
    Reg sine = e_.CreateCopySign(mul_add(mul(r, square), tail, r), r);
    Reg cosine = polynomial(
        square, {-1.138254464534925e-11, 2.087614504941318e-09, -2.755731726587808e-07,
                 2.48015872987544e-05, -0.0013888888888887389, 0.041666666666666664, -0.5, 1});
    return turned(sine, cosine,
                  e_.CreateAdd(e_.CreateBitCast(shifted, integers_), i(quarter_turns)));
  }

  /// With some ten further bits: log(1 + f) = 2 s + 2 s^3 / 3 + s^5 P(s^2), with s = f / (2 + f).
  Pair long_log(Reg x) {
    const auto [n, f] = normalize(x);
    const Pair divisor = exact_sum(c(2), f);
    Reg inverse = div(c(1), divisor.high);
    Reg s = mul(f, inverse);
    const Pair back = exact_product(s, divisor.high);
    Reg s_low = mul(sub(sub(f, back.high), mul_add(s, divisor.low, back.low)), inverse);
    const Pair square = exact_product(s, s);
    const Pair cube = exact_product(square.high, s);
    const Pair third = exact_product(cube.high, c(2. / 3));
    constexpr double kRestOfTwoThirds = 3.700743415417188e-17;
    Reg tail =
        polynomial(square.high, {0.1172432706084679, 0.11706126464563392, 0.1333480879881234,
                                 0.1538459488700718, 0.18181818336099848, 0.22222222221652765,
                                 0.2857142857142937, 0.4, kRestOfTwoThirds});
    const Pair first = exact_sum(mul(n, c(format_.ln2_high)), add(s, s));
    const Pair second = exact_sum(first.high, third.high);
    Reg low = add(add(first.low, second.low), third.low);
    low = mul_add(mul_add(square.low, s, cube.low), c(2. / 3), low);
    low = mul_add(s_low, polynomial(square.high, {2, 2, 2}), low);
    low = mul_add(cube.high, tail, mul_add(n, c(format_.ln2_low), low));
    return exact_sum(second.high, low);
  }

  /// It rounds once at the end, so that a power which float64 can hold comes out exactly.
  Reg positive_pow(Reg x, Reg y) override {
    const Pair logarithm = long_log(abs(x));
    const Pair exponent = exact_product(logarithm.high, y);
    Reg high = at_least(at_most(exponent.high, format_.most_exponent), format_.least_exponent);
    Reg low = e_.CreateSelect(e_.CreateFCmpOEQ(high, exponent.high),
                              mul_add(logarithm.low, y, exponent.low), c(0));
    Reg n = reduce(high).n;
    const Pair r =
        exact_sum(mul_add(n, c(-format_.ln2_high), high), mul_add(n, c(-format_.ln2_low), low));
    const Pair start = exact_sum(c(1), r.high);
    Reg rest =
        mul_add(mul(r.high, r.high), exp_series(r.high), mul_add(r.low, start.high, start.low));
    Reg of_zero = if_below(y, 0, c(kInfinity), if_equal(y, 0, c(1), c(0)));
    return if_equal(x, 0, of_zero, scale(if_equal(x, 0, c(0), add(start.high, rest)), n));
  }
};

}  // namespace

std::unique_ptr<Approximations> float64_approximations(Emitter& e, int lanes) {
  return std::make_unique<Float64Approximations>(e, lanes);
}

}  // namespace tremula
