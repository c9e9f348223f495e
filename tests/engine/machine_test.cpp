#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <map>

#include "target/platform.h"
#include "target/topology.h"

namespace tremula {
namespace {

TEST(Topology, ALargeMachineGetsOneThreadForEachCore) {
  const auto all =
      Topology("pack:2 numa:1 l3:2 l2:2(size=2097152) l1:4(size=32768) core:1 pu:2").processors();
  ASSERT_EQ(all.size(), 32);
  EXPECT_EQ(all[1].number, 2);
  EXPECT_EQ(all[0].l1_bytes, 32 << 10);
  EXPECT_EQ(all[0].l2_bytes, 512 << 10);
  for (size_t core = 0; core < all.size(); ++core) EXPECT_EQ(all[core].domain, core / 8);
}

TEST(Topology, ASmallMachineUsesEachHardwareThread) {
  const auto all = Topology("core:2 pu:2").processors();
  EXPECT_EQ(all.size(), 4);
  EXPECT_EQ(all[0].l2_bytes, 0);
}

using Files = std::map<std::string, std::string>;

/// Gives `read` a folder with these files.
auto with_files(const Files& files, const auto& read) {
  namespace fs = std::filesystem;
  const fs::path root = fs::path(testing::TempDir()) / ("groups" + std::to_string(getpid()));
  for (const auto& [path, text] : files) {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }
  const auto result = read(root);
  fs::remove_all(root);
  return result;
}

GroupLimits limits_with(const Files& files) { return with_files(files, group_limits); }

/// Of a process with 1 KiB in memory and 2 in swap, on a machine with 100 and 50 free.
int64_t free_kibibytes(const std::string& group, const Files& limits) {
  Files files = {{"proc/self/cgroup", group},
                 {"proc/self/status", "RssAnon: 1 kB\nVmSwap: 2 kB\n"},
                 {"proc/meminfo", "MemAvailable: 100 kB\nSwapFree: 50 kB\n"}};
  for (const auto& [path, text] : limits) files["sys/fs/cgroup/" + path] = text;
  return with_files(files, free_memory_bytes) >> 10;
}

TEST(FreeMemory, CountsSwapUpToItsOwnLimitInVersionTwo) {
  auto with_swap = [](const char* most) {
    return free_kibibytes("0::/a/b\n", {{"a/b/memory.max", "10240"}, {"a/memory.swap.max", most}});
  };
  EXPECT_EQ(with_swap("max"), 9 + 50);
  EXPECT_EQ(with_swap("8192"), 9 + 6);
  EXPECT_EQ(with_swap("0"), 9);
}

TEST(FreeMemory, CountsMemoryAndSwapTogetherInVersionOne) {
  auto with = [](const char* total, const char* swappiness) {
    return free_kibibytes("5:memory:/a\n", {{"memory/a/memory.limit_in_bytes", "10240"},
                                            {"memory/a/memory.memsw.limit_in_bytes", total},
                                            {"memory/a/memory.swappiness", swappiness}});
  };
  EXPECT_EQ(with("9223372036854771712", "60"), 9 + 50);
  EXPECT_EQ(with("20480", "60"), 20 - 3);
  EXPECT_EQ(with("20480", "0"), 10 - 3);
}

TEST(Launcher, IsFoundAboveAScriptThatItStarted) {
  const std::string own = "proc/" + std::to_string(getpid());
  const std::string variables = std::string("A=1") + '\0' + "RANKS=2";
  const Files files = {
      {own + "/status", "PPid: 9000001"},       {own + "/environ", variables},
      {"proc/9000001/status", "PPid: 9000002"}, {"proc/9000001/environ", variables},
      {"proc/9000002/status", "PPid: 9000003"}, {"proc/9000002/environ", "RANKS_WANTED=2"}};
  EXPECT_EQ(with_files(files, [](const auto& root) { return launcher_of("RANKS", root); }),
            9000002);
}

TEST(GroupLimits, AreTheTightestOfNestedGroups) {
  const GroupLimits limits = limits_with({{"proc/self/cgroup", "0::/jobs/7/step\n"},
                                          {"sys/fs/cgroup/jobs/cpu.max", "1600000 100000\n"},
                                          {"sys/fs/cgroup/jobs/memory.max", "4096\n"},
                                          {"sys/fs/cgroup/jobs/7/cpu.max", "250000 100000\n"},
                                          {"sys/fs/cgroup/jobs/7/step/cpu.max", "max 100000\n"},
                                          {"sys/fs/cgroup/jobs/7/step/memory.max", "max\n"}});
  EXPECT_EQ(limits.cores, 3);
  EXPECT_EQ(limits.bytes, 4096);
}

TEST(GroupLimits, AreFoundInAContainerWithVersionOne) {
  const GroupLimits limits =
      limits_with({{"proc/self/cgroup", "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n"},
                   {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000\n"},
                   {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
                   {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"}});
  EXPECT_EQ(limits.cores, 2);
  EXPECT_EQ(limits.bytes, kUnlimited);
}

}  // namespace
}  // namespace tremula
