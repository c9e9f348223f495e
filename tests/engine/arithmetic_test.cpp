// Each scalar function's generated code against its reference, on ordinary and extreme values.

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "ir/interpreter.h"
#include "support.h"

namespace tremula {
namespace {

std::vector<double> samples(int count, unsigned seed) {
  const double infinity = std::numeric_limits<double>::infinity();
  std::vector<double> values = {0,    -0.0,  1,        -1,        0.5,         2.5,   -1.5,
                                88,   -88,   100,      -110,      127,         -128,  65504,
                                1e-7, 1e-20, 1e-40,    3e38,      -3e38,       1e300, 63,
                                64,   255,   infinity, -infinity, std::nan("")};
  std::mt19937 random(seed);
  std::normal_distribution<double> normal;
  while (std::ssize(values) < count)
    values.push_back(normal(random) * std::exp(2 * normal(random)));
  std::ranges::shuffle(values, random);
  return values;
}

void expect_close(const Tensor& got, const Tensor& wanted, const Tensor& input, Value node) {
  const DType dtype = node->dtype();
  double tolerance = dtype == DType::F32 ? 6e-7 : 0;
  if (dtype == DType::F64 && is_transcendental(node->attrs.fn)) tolerance = 1.2e-15;
  if (is_half(dtype) && (node->is(Fn::Sqrt) || is_transcendental(node->attrs.fn)))
    tolerance = 0x1p-7;
  const std::vector<double> a = elements_of(got);
  const std::vector<double> b = elements_of(wanted);
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]))) continue;
    ASSERT_LE(std::abs(a[i] - b[i]),
              tolerance * (std::abs(b[i]) + (dtype == DType::F64 ? 1e-307 : 1e-37)))
        << definition(node->attrs.fn).name << " from " << name_of(input.type().dtype) << " to "
        << name_of(dtype) << " of " << elements_of(input)[i] << " is " << a[i] << ", not " << b[i];
  }
}

TEST(Arithmetic, EveryFunctionInEveryType) {
  constexpr int kCount = 1003;
  for (int d = 0; d <= static_cast<int>(DType::F64); ++d) {
    const auto dtype = static_cast<DType>(d);
    Program program;
    Builder b(program);
    const Values operands = {b.input({dtype, {kCount}}), b.input({dtype, {kCount}})};
    Values& results = program.main.results;
    for (int f = 0; f < kFnCount; ++f) {
      const auto fn = static_cast<Fn>(f);
      const int arity = definition(fn).arity;
      for (int to = 0; arity < 3 && to <= static_cast<int>(DType::F64); ++to) {
        if (!accepts(fn, std::vector(arity, dtype), static_cast<DType>(to))) continue;
        if (fn == Fn::Bitcast && is_float(dtype)) continue;  // NaNs may differ in their bits
        results.push_back(
            b.apply(fn, {operands.begin(), operands.begin() + arity}, static_cast<DType>(to)));
      }
    }
    Value bits = b.random_bits(b.scalar(DType::I64, {.integer = 1234567890123}), {kCount});
    for (DType to : {DType::F16, DType::BF16}) {
      if (dtype == DType::F32)
        results.push_back(b.apply(Fn::RoundStochastic, {operands[0], bits}, to));
    }
    const Tensors inputs = {tensor_of(dtype, samples(kCount, 1)),
                            tensor_of(dtype, samples(kCount, 2))};
    Executable executable(borrowed(program), std::make_shared<State>());
    const Tensors got = call(executable, inputs);
    Tensors variables;
    const Tensors wanted = interpret(program, inputs, variables);
    for (size_t i = 0; i < got.size(); ++i) expect_close(got[i], wanted[i], inputs[0], results[i]);
  }
}

}  // namespace
}  // namespace tremula
