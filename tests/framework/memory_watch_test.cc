#include "framework/tables/memory_watch.h"

#include "tests/framework/support.h"

namespace cleave {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

class Memory : public InFolder {
 public:
  void put(const std::string& name, const std::string& content) const {
    make_folder((folder / name).parent_path());
    write_to(folder / name, content);
  }
  void put_mib(const std::string& name, int64_t mib) const {
    put(name, fmt::format("{}\n", mib * kMiB));
  }
  void machine(int64_t total, int64_t available, int64_t swap = 0) const {
    put("proc/meminfo",
        fmt::format("MemTotal: {} kB\nMemFree: 1 kB\nMemAvailable:  {} kB\nSwapFree: {} kB\n",
                    total * 1024, available * 1024, swap * 1024));
  }
  [[nodiscard]] std::string verdict() const { return MemoryWatch({}, folder).check(8 * kMiB); }
};

TEST_F(Memory, TheLimitCountsToTheByte) {
  MemoryWatch watch(100, folder);
  EXPECT_EQ(watch.check(100), "");
  EXPECT_EQ(watch.check(101), "has reached its memory limit of 100 bytes");
}

TEST_F(Memory, ASystemThatTellsNothingStopsNothing) { EXPECT_EQ(verdict(), ""); }

TEST_F(Memory, ASixteenthOfTheMachineIsKeptFreeUpToAGibibyte) {
  machine(4096, 256);
  EXPECT_EQ(verdict(), "");
  machine(4096, 255);
  EXPECT_EQ(verdict(), "is running out of memory, with 255 MiB left of its machine's 4096 MiB");
  machine(4096, 255, 1);
  EXPECT_EQ(verdict(), "");
  machine(1 << 20, 1024);
  EXPECT_EQ(verdict(), "");
}

TEST_F(Memory, OnlyTablesThatGrowAreStoppedEvenUnderAHigherLimit) {
  MemoryWatch watch(1000 * kMiB, folder);
  machine(4096, 4000);
  EXPECT_EQ(watch.check(50 * kMiB), "");
  machine(4096, 10);
  EXPECT_EQ(watch.check(50 * kMiB), "");
  EXPECT_EQ(watch.check(10 * kMiB), "");
  EXPECT_THAT(watch.check(14 * kMiB), HasSubstr("10 MiB left"));
}

TEST_F(Memory, AGroupAboveCountsAndItsCachedFilesAreFree) {
  machine(4096, 4000);
  put("proc/self/cgroup", "0::/jobs/7\n");
  put("sys/fs/cgroup/jobs/7/memory.max", "max\n");
  put_mib("sys/fs/cgroup/jobs/memory.max", 1024);
  put_mib("sys/fs/cgroup/jobs/memory.current", 1000);
  EXPECT_THAT(verdict(), HasSubstr("24 MiB left of its control group's 1024 MiB"));
  put("sys/fs/cgroup/jobs/memory.stat",
      fmt::format("anon 5\ninactive_file {}\nactive_file {}\n", 30 * kMiB, 10 * kMiB));
  EXPECT_EQ(verdict(), "");
}

TEST_F(Memory, AContainerOfTheFirstVersionSeesItsGroupAtTheTop) {
  put("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n0::/\n");
  put_mib("sys/fs/cgroup/memory/memory.usage_in_bytes", 250);
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(verdict(), "");
  put_mib("sys/fs/cgroup/memory/memory.limit_in_bytes", 256);
  put("sys/fs/cgroup/memory/memory.stat", fmt::format("total_inactive_file {}\n", 25 * kMiB));
  EXPECT_THAT(verdict(), HasSubstr("31 MiB left of its control group's 256 MiB"));
}

}  // namespace
}  // namespace cleave
