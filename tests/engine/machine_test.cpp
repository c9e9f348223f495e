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

GroupLimits limits_with(const std::map<std::string, std::string>& files) {
  namespace fs = std::filesystem;
  const fs::path root = fs::path(testing::TempDir()) / ("groups" + std::to_string(getpid()));
  for (const auto& [path, text] : files) {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }
  const GroupLimits limits = group_limits(root);
  fs::remove_all(root);
  return limits;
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
