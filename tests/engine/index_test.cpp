#include "kernel/index.h"

#include <gtest/gtest.h>

#include <random>

#include "ir/tensor.h"

namespace tremula {
namespace {

int64_t value_at(const Index& index, const Dims& point) {
  return index.substitute([&](const Index::Atom& atom) { return Index(point[atom.id]); })
      .constant();
}

TEST(Index, SplittingAndJoiningCancels) {
  const Index i = Index::axis(0, 100);
  EXPECT_EQ(i / 7 * 7 + i % 7, i);
}

TEST(Index, RangesRemoveQuotients) {
  const Index row = Index::axis(0, 5);
  const Index column = Index::axis(1, 8);
  EXPECT_EQ((row * 8 + column) / 8, row);
  EXPECT_EQ((row * 8 + column) % 8, column);
  EXPECT_EQ((row * 8 + column) / 16, row / 2);
}

TEST(Index, QuotientsRoundDownAndStayInBounds) {
  std::mt19937 random(1);
  auto between = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  for (int trial = 0; trial < 300; ++trial) {
    const Dims shape = {between(1, 7), between(1, 7)};
    const int a = between(-8, 8);
    const int b = between(-8, 8);
    const int c = between(-20, 20);
    const int divisor = between(1, 12);
    const Index quotient =
        (Index::axis(0, shape[0]) * a + Index::axis(1, shape[1]) * b + c) / divisor;
    for_each_index(shape, [&](const Dims& point) {
      const int64_t expected = (point[0] * a + point[1] * b + c + 1000L * divisor) / divisor - 1000;
      ASSERT_EQ(value_at(quotient, point), expected) << quotient.text();
      ASSERT_LE(quotient.lowest(), expected);
      ASSERT_GE(quotient.highest(), expected);
    });
  }
}

}  // namespace
}  // namespace tremula
