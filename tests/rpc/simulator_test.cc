#include "tests/rpc/simulator/simulator.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

namespace cleave::sim {
namespace {

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
constexpr uint64_t kUsualSeeds = 200;
#else
constexpr uint64_t kUsualSeeds = 1000;
#endif

// CLEAVE_SEEDS is FIRST-LAST, or one seed.
std::pair<uint64_t, uint64_t> chosen_seeds() {
  const char* choice = std::getenv("CLEAVE_SEEDS");
  if (choice == nullptr) return {0, kUsualSeeds - 1};
  const std::string text = choice;
  return {std::stoull(text), std::stoull(text.substr(text.find('-') + 1))};
}

TEST(Simulator, FindsEveryPromiseKept) {
  const auto [first, last] = chosen_seeds();
  Simulator simulator;
  int violations = 0;
  for (uint64_t seed = first; seed <= last && violations < 20; ++seed) {
    std::string trace;
    const Verdict verdict = simulator.run(seed, first == last ? &trace : nullptr);
    std::cout << trace;
    if (verdict.violation.empty()) continue;
    ++violations;
    ADD_FAILURE() << "CLEAVE_SEEDS=" << seed << " replays this: " << verdict.violation;
  }
  for (const auto& [name, count] : simulator.counts()) std::cout << count << ' ' << name << '\n';
  if (last - first + 1 < kUsualSeeds) return;
  for (const char* name :
       {"attempts that failed cleanly", "jobs finished from a checkpoint", "kills survived",
        "restarted trainers that finished", "jobs finished after several failovers",
        "faults in the middle of a move", "steps finished for a lost trainer"}) {
    EXPECT_TRUE(simulator.counts().contains(name) && simulator.counts().at(name) > 0)
        << "there were no " << name;
  }
}

// These lie beyond the usual seeds.
TEST(Simulator, PassesSeedsThatOnceFailed) {
  constexpr uint64_t kGoodbyeMeetsTwoResets = 7763;
  constexpr uint64_t kTrainerAndPserverBothRestart = 26004;
  constexpr uint64_t kPserverIsSlowAtTheTimeLimit = 24724;
  constexpr uint64_t kJobFailsBeforeAnyTrainerComes = 73241;
  constexpr uint64_t kAnotherTrainersPserverHangs = 79671;
  constexpr uint64_t kLeaderOfASaveWithoutTheIdleDies = 20819;
  constexpr uint64_t kDrainingPserverNeverHearsItsBackup = 15372;
  constexpr uint64_t kTrainerWaitsToReturnToAStuckJob = 51808;
  for (const uint64_t seed : {kTrainerWaitsToReturnToAStuckJob, kLeaderOfASaveWithoutTheIdleDies,
                              kDrainingPserverNeverHearsItsBackup, kGoodbyeMeetsTwoResets,
                              kPserverIsSlowAtTheTimeLimit, kTrainerAndPserverBothRestart,
                              kJobFailsBeforeAnyTrainerComes, kAnotherTrainersPserverHangs}) {
    EXPECT_EQ(Simulator().run(seed).violation, "") << "seed " << seed;
  }
}

TEST(Simulator, ReplaysASeedExactly) {
  Simulator simulator;
  uint64_t previous = 0;
  for (uint64_t seed = 0; seed < 30; ++seed) {
    std::string trace;
    const uint64_t digest = simulator.run(seed).digest;
    EXPECT_EQ(Simulator().run(seed, &trace).digest, digest) << "seed " << seed;
    EXPECT_NE(digest, std::exchange(previous, digest));
  }
}

}  // namespace
}  // namespace cleave::sim
