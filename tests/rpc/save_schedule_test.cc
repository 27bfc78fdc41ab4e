#include "rpc/cluster/save_schedule.h"

#include <gmock/gmock.h>

#include <vector>

namespace cleave {
namespace {

using testing::ElementsAre;

struct Saves {
  std::vector<Seconds> starts;
  Seconds saving = 0;
};

// A step every half second.
Saves run_for(Seconds end, SaveSchedule schedule, Seconds cost, int64_t bytes = 0) {
  Saves saves;
  Seconds now = 0;
  for (int64_t step = 0; now < end; ++step) {
    schedule.note_steps(step, step + 1, bytes, now);
    if (schedule.is_due()) {
      schedule.begin_save(saves.starts.emplace_back(now));
      schedule.end_save(now += cost);
      saves.saving += cost;
    }
    now += 0.5;
  }
  return saves;
}

TEST(SaveSchedule, SavesEarlyAndThenEveryTenMinutes) {
  EXPECT_THAT(run_for(2300, {0, 0}, 0).starts,
              ElementsAre(1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 1624, 2224));
}

TEST(SaveSchedule, KeepsSavesWithinTwoPercentOfAnyRun) {
  for (const Seconds cost : {0.1, 3.0, 60.0}) {
    for (const Seconds end : {10.0, 200.0, 5000.0, 50000.0}) {
      EXPECT_LE(run_for(end, {0, 0}, cost, static_cast<int64_t>(cost * 500e6)).saving, 0.02 * end);
    }
    EXPECT_GT(run_for(50000, {0, 0}, cost).starts.size(), 15U);
  }
}

TEST(SaveSchedule, AGivenIntervalHoldsEvenIfSavesAreSlow) {
  EXPECT_THAT(run_for(20, {0, 5}, 1).starts, ElementsAre(1, 7, 13, 19));
}

TEST(SaveSchedule, CountsStepsInThePlaceOfTime) {
  EXPECT_THAT(run_for(10, {8, SaveSchedule::kNever}, 0).starts, ElementsAre(3.5, 7.5));
}

}  // namespace
}  // namespace cleave
