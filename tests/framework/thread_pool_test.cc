#include "framework/base/thread_pool.h"

#include <gmock/gmock.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <numeric>
#include <thread>
#include <vector>

#include "framework/base/error.h"
#include "framework/base/host.h"
#include "tests/framework/support.h"

namespace cleave {
namespace {

TEST(ParallelFor, CallsEachIndexOnceWithASlotOfItsOwn) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    const ThreadPool::Use use(&pool);
    for (int64_t count = 0; count < 300; count += 7) {
      std::vector<int> calls(count);
      std::vector<int64_t> by_slot(threads);  // not atomic, so that a shared slot is a race

      parallel_for(count, [&](int64_t index, int slot) {
        ++calls[index];
        ++by_slot.at(slot);
      });

      EXPECT_THAT(calls, testing::Each(1));
      EXPECT_EQ(std::reduce(by_slot.begin(), by_slot.end()), count);
    }
  }
}

TEST(ParallelFor, RunsOnAllThreadsAtOnceAlsoFromWithinALoop) {
  ThreadPool pool(4);
  const ThreadPool::Use use(&pool);
  std::atomic<int> arrived = 0;
  std::atomic<int> met = 0;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);

  parallel_for(2, [&](int64_t, int) {
    parallel_for(2, [&](int64_t, int) {
      for (++arrived; arrived < 4 && std::chrono::steady_clock::now() < deadline;)
        std::this_thread::yield();
      met += arrived == 4 ? 1 : 0;
    });
  });

  EXPECT_EQ(met, 4);
}

TEST(ParallelFor, ThrowsTheErrorOfTheLowestIndex) {
  ThreadPool pool(3);
  const ThreadPool::Use use(&pool);
  const auto work = [](int64_t index, int) {
    if (index == 5) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (index >= 5) fail("index {}", index);
  };

  EXPECT_THAT([&] { parallel_for(100, work); }, testing::ThrowsMessage<Error>("index 5"));
}

TEST(ParallelFor, HelpersRoundAsTheCallerDoes) {
  ThreadPool pool(3);
  const ThreadPool::Use use(&pool);
  std::vector<float> sums(60, 1);
  std::fesetround(FE_UPWARD);

  parallel_for(60, [&](int64_t index, int) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    sums[index] += 1e-10F;
  });

  std::fesetround(FE_TONEAREST);
  EXPECT_THAT(sums, testing::Each(testing::Gt(1)));
}

TEST(ParallelRanges, CoverAllOnceAndNoneIsTooShort) {
  ThreadPool pool(3);
  const ThreadPool::Use use(&pool);
  for (const int64_t count : {10, 29, 50, 1001}) {
    std::vector<int> calls(count);

    parallel_ranges(count, 10, [&](int64_t first, int64_t end) {
      EXPECT_GE(end - first, 10);
      while (first < end) ++calls[first++];
    });

    EXPECT_THAT(calls, testing::Each(1));
  }
}

class Cores : public InFolder {
 public:
  [[nodiscard]] int with(const std::string& name, const std::string& content) const {
    make_folder((folder / name).parent_path());
    write_to(folder / name, content);
    return usable_cores(0, folder);
  }
};

TEST_F(Cores, AQuotaOfAnyGroupAboveCounts) {
  const int all = with("proc/self/cgroup", "0::/jobs/ours\n");
  if (all == 1) GTEST_SKIP() << "one core cannot be limited further";
  EXPECT_EQ(with("sys/fs/cgroup/jobs/ours/cpu.max", "max 100000\n"), all);
  EXPECT_EQ(with("sys/fs/cgroup/jobs/cpu.max", "200000 100000\n"), 2);
  EXPECT_EQ(with("sys/fs/cgroup/jobs/cpu.max", "150000 100000\n"), 1);
  EXPECT_EQ(with("sys/fs/cgroup/jobs/cpu.max", "10000 100000\n"), 1);
}

TEST_F(Cores, SoDoesOneOfVersion1) {
  const int all = with("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/ours\n");
  if (all == 1) GTEST_SKIP() << "one core cannot be limited further";
  EXPECT_EQ(with("sys/fs/cgroup/cpu,cpuacct/ours/cpu.cfs_period_us", "100000\n"), all);
  EXPECT_EQ(with("sys/fs/cgroup/cpu,cpuacct/ours/cpu.cfs_quota_us", "-1\n"), all);
  EXPECT_EQ(with("sys/fs/cgroup/cpu,cpuacct/ours/cpu.cfs_quota_us", "100000\n"), 1);
}

}  // namespace
}  // namespace cleave
