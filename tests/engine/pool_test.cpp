#include "runtime/pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <latch>
#include <thread>
#include <utility>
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

TEST(Pool, WorkersTakeTheCallersFloatMode) {
  for (const int rounding : {FE_TONEAREST, FE_UPWARD, FE_TONEAREST}) {
    std::fesetround(rounding);
    std::vector<FloatMode> modes(3);
    std::latch together(3);  // or the caller might take all shares
    Pool::instance().run(3, [&](int share) {
      modes[share] = float_mode();
      together.arrive_and_wait();
    });
    EXPECT_EQ(modes, std::vector(3, float_mode()));
  }
}

thread_local int number_in_team = 0;

void run_team(void (*work)(void*), void* context, unsigned threads, unsigned) {
  std::vector<std::jthread> others;
  for (int number = 1; std::cmp_less(number, threads); ++number) {
    others.emplace_back([=] {
      number_in_team = number;
      work(context);
    });
  }
  work(context);
}

TEST(Pool, BorrowsATeamAndGivesItBack) {
  for (int threads : {1, 3, 6}) {
    const OpenMpTeam team{run_team, [] { return number_in_team; }, threads};
    Pool::borrowing(team, 3, [] { EXPECT_TRUE(each_share_runs_once(4, 500)); });
    EXPECT_THROW(Pool::borrowing(team, 3, [] { throw std::bad_alloc(); }), std::bad_alloc);
  }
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
