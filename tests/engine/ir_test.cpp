#include <gtest/gtest.h>

#include "fuzz/random_program.h"
#include "ir/interpreter.h"
#include "ir/text.h"
#include "support.h"

namespace tremula {
namespace {

std::vector<double> evaluate_text(std::string_view text, const Tensors& inputs) {
  Tensors variables;
  return elements_of(interpret(parse(text), inputs, variables)[0]);
}

TEST(Text, ReadsBackWhatItPrints) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    const std::string text = to_text(random_program(seed));
    ASSERT_EQ(to_text(parse(text)), text);
  }
}

TEST(Text, KeepsAwkwardNames) {
  Program program;
  Builder b(program);
  const Origin origin{"my \"file\"\n\\.py:3", "layer {0}", 2, 1};
  b.origin = std::make_shared<Origin>(origin);
  program.main.results = {b.read(b.declare("a \"b\"\n", {DType::F32, {}}))};
  const Program copy = parse(to_text(program));
  EXPECT_EQ(copy.variables[0].name, program.variables[0].name);
  EXPECT_EQ(*copy.main.results[0]->origin, origin);
}

TEST(Verifier, RefusesMalformedPrograms) {
  const std::string start = "input f32[4]\nvariable \"v\" f32[4]\n%0 = input f32[4] ()\n";
  EXPECT_NO_THROW(parse(start + "yield (%0)"));
  for (const char* rest : {
           "%1 = reshape f32[5] (%0)\nyield (%1)",
           "%1 = add f32[4] (%0)\nyield (%1)",
           "%1 = neg f32[4] (%7)\nyield (%1)",
           "%1 = slice f32[3] (%0) offsets=[2] steps=[1]\nyield (%1)",
           "%1 = read f32[3] ()\nyield (%1)",
           "%1 = write f32[] (%0)\n%2 = write f32[] (%0)\nyield (%0)",
           "%1 = counter i64[] () limit=3\nyield (%1)",
           "%1 = frobnicate f32[4] (%0)\nyield (%1)",
       }) {
    EXPECT_THROW(parse(start + rest), InternalError) << rest;
  }
}

TEST(Interpreter, PadsAndSlices) {
  EXPECT_EQ(evaluate_text(R"(input f32[3]
    %0 = input f32[3] ()
    %1 = pad f32[7] (%0) offsets=[1] steps=[2]
    %2 = slice f32[5] (%1) offsets=[5] steps=[-1]
    yield (%2))",
                          {tensor_of(DType::F32, {1, 2, 3})}),
            (std::vector<double>{3, 0, 2, 0, 1}));
}

TEST(Interpreter, ConvolvesWithPadding) {
  Program program;
  Builder b(program);
  Value x = b.literal(tensor_of(DType::F32, {1, 2, 3, 4}));
  Value w = b.literal(tensor_of(DType::F32, {1, 10, 100}));
  Value y = b.contract(x, w, {{{.label = 0, .tap = 1, .padding = 1}}, {{1}}, {{0}}}, {4});
  program.main.results = {y};
  std::vector<Tensor> variables;
  EXPECT_EQ(elements_of(interpret(program, {}, variables)[0]),
            (std::vector<double>{210, 321, 432, 43}));
}

TEST(Interpreter, LoopsCarryStackAndSum) {
  Program program;
  Builder b(program);
  Value x = b.input({DType::F32, {3}});
  program.main.results = b.loop(3, {b.full({DType::F32, {1}}, 1)}, {Yield::Stack, Yield::Sum},
                                [&](Value i, const Values& carried) {
                                  Value next = b.apply(Fn::Mul, {carried[0], b.piece(x, i)});
                                  return Values{next, next, next};
                                });
  Tensors variables;
  const Tensors results =
      interpret(program, std::array{tensor_of(DType::F32, {2, 3, 4})}, variables);
  EXPECT_EQ(elements_of(results[0]), std::vector<double>{24});
  EXPECT_EQ(elements_of(results[1]), (std::vector<double>{2, 6, 24}));
  EXPECT_EQ(elements_of(results[2]), std::vector<double>{32});
}

}  // namespace
}  // namespace tremula
