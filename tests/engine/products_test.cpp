// Matrix products that are large enough for strips, on machines whose caches cut them.

#include <gtest/gtest.h>

#include "fuzz/random_options.h"
#include "support.h"

namespace tremula {
namespace {

Program random_product(Choices& c) {
  const DType dtype = c.among({DType::F32, DType::F32, DType::F64, DType::BF16});
  const Dims extents = {c.between(20, 150), c.among({7, 64, 130, 300, 1100}), c.between(5, 100), 2};
  std::vector<Subscripts> subscripts = {{{0}, {1}}, {{1}, {2}}, {{0}, {2}}};
  const bool has_batch = c.one_in(4);
  std::array<Dims, 3> shapes;
  for (int t = 0; t < 3; ++t) {
    if (has_batch && (t != 1 || c.one_in(2))) subscripts[t].push_back({3});
    subscripts[t] = c.shuffled(subscripts[t]);
    for (const Subscript& s : subscripts[t]) shapes[t].push_back(extents[s.label]);
  }

  Program program;
  Builder b(program);
  auto factor = [&](const char* name, const Dims& shape) {
    return c.one_in(3) ? b.read(b.declare(name, {dtype, shape}, VariableRole::Model))
                       : b.input({dtype, shape});
  };
  Value lhs = factor("lhs", shapes[0]);
  Value result = b.contract(lhs, factor("rhs", shapes[1]), subscripts, shapes[2]);
  program.main.results = {result};
  if (c.one_in(2))
    program.main.results.push_back(b.apply(Fn::Max, {result, b.input(result->type)}));
  return program;
}

TEST(Products, StripsEqualTheInterpreter) {
  int strips = 0, unrolled = 0, cut = 0, doubles = 0;
  for (unsigned seed = 0; seed < 60; ++seed) {
    Choices choices(seed);
    CompileOptions options = random_options(choices);
    options.target.l2_bytes = choices.among({1 << 20, 128 << 10});
    options.target.costs.fewest_strips = 2;
    const Program program = random_product(choices);
    for (const auto& [kernel, schedule] : make_plan(program, options).kernels) {
      if (!schedule.strip_axes) continue;
      ++strips;
      unrolled += schedule.unroll > 1;
      cut += schedule.cuts_sum(kernel);
      doubles += program.main.results[0]->dtype() == DType::F64;
    }
    EXPECT_NO_THROW(check_against_interpreter(program, options)) << "case " << seed;
  }
  for (int reached : {strips, unrolled, cut, doubles}) EXPECT_GE(reached, 5);
}

}  // namespace
}  // namespace tremula
