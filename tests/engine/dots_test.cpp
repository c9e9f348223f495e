#include <gtest/gtest.h>

#include "ir/builder.h"
#include "support.h"

namespace tremula {
namespace {

class Dots : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (!dot_instructions()[GetParam()].is_present()) GTEST_SKIP() << "not on this processor";
  }

  static void check(const Dims& lhs, const Dims& rhs, const std::vector<Subscripts>& subscripts,
                    const Dims& result) {
    Program program;
    Builder b(program);
    Value x = b.input({DType::BF16, lhs});
    program.main.results = {b.contract(x, b.input({DType::BF16, rhs}), subscripts, result)};
    for (int64_t l1_bytes : {48 << 10, 2 << 10}) {
      const CompileOptions options{.target = {.vectors = Target::Vectors::Avx512,
                                              .l1_bytes = l1_bytes,
                                              .threads = 2,
                                              .costs = {.dot_handicap = 0.001},
                                              .dot = GetParam()}};
      EXPECT_TRUE(std::ranges::any_of(make_plan(program, options).kernels,
                                      [](const auto& k) { return k.schedule.has_dot(); }));
      check_against_interpreter(program, options);
    }
  }
};

TEST_P(Dots, MultiplyInEachTransposition) {
  for (auto [m, k, n] : {std::array<int64_t, 3>{32, 64, 32}, {45, 101, 70}, {3, 7, 5}}) {
    const Subscripts result = {{0}, {2}};
    check({m, k}, {k, n}, {{{0}, {1}}, {{1}, {2}}, result}, {m, n});
    check({m, k}, {n, k}, {{{0}, {1}}, {{2}, {1}}, result}, {m, n});
    check({k, m}, {k, n}, {{{1}, {0}}, {{1}, {2}}, result}, {m, n});
  }
}

TEST_P(Dots, Convolve) {
  check({2, 9, 19, 40}, {3, 3, 40, 24},
        {{{0}, {3, 5, 1, 1, 0}, {4, 6, 1, 1, 0}, {1}}, {{5}, {6}, {1}, {2}}, {{0}, {3}, {4}, {2}}},
        {2, 7, 17, 24});
}

TEST_P(Dots, TakeTheTermsOfASlabFromSeveralAxes) {
  check({5, 9, 7, 40}, {5, 7, 5, 36},
        {{{0}, {3, 5, 1, 1, 0}, {4, 6, 1, 1, 0}, {1}}, {{0}, {3}, {4}, {2}}, {{5}, {6}, {1}, {2}}},
        {3, 3, 40, 36});
}

INSTANTIATE_TEST_SUITE_P(All, Dots, testing::Range<int>(0, std::ssize(dot_instructions())));

}  // namespace
}  // namespace tremula
