#include "runtime/quota.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace ferrule::runtime {
namespace {

class QuotaTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }

  int32_t quota() const { return os::processorQuota(root_); }

 private:
  std::filesystem::path root_ = testing::TempDir() + "quota" + std::to_string(getpid());
};

TEST_F(QuotaTest, ThereMayBeNone) {
  EXPECT_EQ(quota(), 0);
  write("proc/self/cgroup", "0::/\n1:cpu:/\nnonsense");
  write("sys/fs/cgroup/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(quota(), 0);
}

TEST_F(QuotaTest, TheLeastOfNestedGroupsHoldsAndIsRoundedUp) {
  write("proc/self/cgroup", "0::/pods/pod/container\n");
  write("sys/fs/cgroup/pods/pod/container/cpu.max", "800000 100000\n");
  EXPECT_EQ(quota(), 8);
  write("sys/fs/cgroup/pods/cpu.max", "250000 100000\n");
  EXPECT_EQ(quota(), 3);
}

TEST_F(QuotaTest, AContainerOfTheFirstVersionSeesItsGroupAtTheMount) {
  write("proc/self/cgroup", "5:cpuset:/other\n4:cpuacct,cpu:/docker/0123\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(quota(), 1);
}

}  // namespace
}  // namespace ferrule::runtime
