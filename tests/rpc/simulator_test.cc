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
  const std::map<uint64_t, std::string> stories{
      {7763, "a goodbye meets two resets"},
      {15372, "a draining pserver never hears its backup"},
      {20819, "the leader of a save without the idle dies"},
      {24724, "a pserver is slow at the time limit"},
      {26004, "a trainer and a pserver both restart"},
      {51808, "a trainer waits to return to a stuck job"},
      {51929, "a trainer that the coordinator has given up wakes after the job"},
      {73241, "the job fails before any trainer comes"},
      {79671, "another trainer's pserver hangs"},
      {195090, "a primary is cut off while its backup is slow"},
      {235985, "the first connection between two pservers is silent"},
      {290476, "a pserver's hang ends at the time limit"},
      {317227, "a pserver wakes, and the others have forgotten it"},
      {351880, "a joining copy lags so far that the save it must load is removed"},
      {404796, "a trainer is drained while a pserver is slow"},
      {506102, "a primary dies while its backup is slow"},
      {679166, "a trainer is drained in an evaluation while a pserver is slow"},
      {802140, "a resize comes as the coordinator is told to stop"},
      {860887, "a copy wants its rows while a save waits for a slow pserver"},
      {980260, "a pserver's links come back one by one after a cut"},
      {1187845, "a late trainer founds a second job with a pserver of the first"},
      {1309417, "a pserver is cut off before it can redial a silent connection"},
      {1344846, "a trainer dies in a push, and its stand-in in making that again"},
      {2005082, "the news of a lost trainer overtakes the hello of another's replacement"},
      {3065985, "the links of replaced trainers make a pserver think that it is cut off"},
      {3185773, "a failed pserver takes a replacement for the trainer that has not come"},
      {3347880, "an idle trainer with a half-applied push is lost during a save"},
      {3367468, "one pserver has given a frozen trainer up, and the others have not"},
  };
  for (const auto& [seed, story] : stories) {
    const bool needs_spread_faults = seed == 235985 || seed == 860887;
    EXPECT_EQ(Simulator(!needs_spread_faults).run(seed).violation, "")
        << "seed " << seed << ": " << story;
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
