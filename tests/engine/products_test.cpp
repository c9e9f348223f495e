// Products that are large enough for strips and blocks, on machines whose caches cut them.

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
      cut += !schedule.cut_axes(kernel).empty();
      doubles += program.main.results[0]->dtype() == DType::F64;
    }
    EXPECT_NO_THROW(check_against_interpreter(program, options)) << "case " << seed;
  }
  for (int reached : {strips, unrolled, cut, doubles}) EXPECT_GE(reached, 5);
}

TEST(Products, ConvolutionsCutSeveralAxesOfTheirSums) {
  int cut = 0;
  for (unsigned seed = 0; seed < 24; ++seed) {
    Choices c(seed);
    CompileOptions options = random_options(c);
    options.target.l1_bytes = 1 << 10;
    const int64_t stride = c.between(1, 2), padding = c.between(0, 1), size = c.between(3, 9);
    const int64_t places = (size + 2 * padding - 3) / stride + 1;
    const int64_t channels = c.between(9, 40), features = c.between(9, 40);
    std::vector<Subscripts> subscripts = {
        {{0}, {1}, {3, 5, stride, 1, padding}, {4, 6, stride, 1, padding}},
        {{2}, {1}, {5}, {6}},
        {{0}, {2}, {3}, {4}}};
    std::vector<Dims> shapes = {
        {3, channels, size, size}, {features, channels, 3, 3}, {3, features, places, places}};
    std::swap(subscripts[seed % 3], subscripts[2]);  // forward, or either gradient
    std::swap(shapes[seed % 3], shapes[2]);
    Program program;
    Builder b(program);
    Value lhs = b.input({DType::F32, shapes[0]});
    program.main.results = {
        b.contract(lhs, b.input({DType::F32, shapes[1]}), subscripts, shapes[2])};
    for (const auto& [kernel, schedule] : make_plan(program, options).kernels)
      cut += schedule.cut_axes(kernel).size() > 1;
    EXPECT_NO_THROW(check_against_interpreter(program, options)) << "case " << seed;
  }
  EXPECT_GE(cut, 8);
}

TEST(Products, AWindowWithOnePositionIsAPlainProduct) {
  Program program;
  Builder b(program);
  Value features = b.input({DType::F32, {4, 20, 1}});
  program.main.results = {b.contract(features, b.input({DType::F32, {20, 9, 7}}),
                                     {{{0}, {2}, {3}}, {{2}, {1}, {4}}, {{0}, {1}, {3, 4}}},
                                     {4, 9, 7})};
  for (const auto& [kernel, schedule] : make_plan(program, {}).kernels)
    EXPECT_TRUE(kernel.guards.empty()) << kernel.text();
  check_against_interpreter(program, {});
}

TEST(Products, AnUpdateOfBoundFiltersTransposesOnlyTheirGradient) {
  Program program;
  Builder b(program);
  const Type type{DType::F32, {48, 32, 3, 3}};
  Value image = b.input({DType::F32, {2, 32, 7, 7}});
  Value step = b.contract(image, b.input({DType::F32, {2, 48, 5, 5}}),
                          {{{0}, {1}, {3, 5}, {4, 6}}, {{0}, {2}, {3}, {4}}, {{2}, {1}, {5}, {6}}},
                          type.shape);
  for (const char* name : {"momentum", "filters"}) {
    const auto variable = b.declare(name, type, VariableRole::Model);
    program.variables[variable].is_bound = true;
    step = b.apply(Fn::Add, {b.read(variable), step});
    b.write(variable, step);
  }
  for (auto vectors : {Target::Vectors::Avx2, Target::Vectors::Avx512}) {
    const Plan plan = make_plan(program, {.target = {.vectors = vectors}, .winograd = false});
    std::vector<size_t> stores;
    for (const Command& command : plan.commands) {
      if (command.name.ends_with("[48,32,3,3]"))
        stores.push_back(plan.kernels[command.number].kernel.stores.size());
    }
    EXPECT_EQ(stores, (std::vector<size_t>{1, 2})) << plan.text();
  }
}

}  // namespace
}  // namespace tremula
