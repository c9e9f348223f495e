#include "runtime/pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <vector>

namespace tremula {
namespace {

bool each_share_runs_once(int shares, int rounds) {
  std::vector<int> runs(shares);
  for (int round = 0; round < rounds; ++round) {
    Pool::instance().run(shares, [&](int share) { ++runs[share]; });
  }
  return std::ranges::count(runs, rounds) == shares;
}

TEST(Pool, RunsEachShareOnce) {
  for (int shares : {1, 2, 5, 16}) EXPECT_TRUE(each_share_runs_once(shares, 2000));
}

TEST(Pool, ServesSeveralCallers) {
  std::vector<std::jthread> callers;
  callers.reserve(4);
  for (int i = 0; i < 4; ++i)
    callers.emplace_back([] { EXPECT_TRUE(each_share_runs_once(3, 2000)); });
}

TEST(Pool, WorksInAForkedChild) {
  ASSERT_TRUE(each_share_runs_once(3, 10));
  const pid_t child = fork();
  if (child == 0) _exit(each_share_runs_once(3, 100) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace tremula
