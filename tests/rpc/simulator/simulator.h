#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "tests/rpc/simulator/judge.h"

namespace cleave::sim {

struct Verdict {
  std::string violation;  // empty if every promise was kept
  uint64_t digest = 0;    // equal for equal runs
};

// Draws a job and its faults from a seed, and restarts the job until it has finished.
// docs/simulator.md describes it.
class Simulator {
 public:
  explicit Simulator(bool bunches_faults = true) : bunches_faults_(bunches_faults) {}

  // Appends what happens to `trace`, if it is not null.
  Verdict run(uint64_t seed, std::string* trace = nullptr);

  // How often things of note have happened in all runs, by name.
  [[nodiscard]] const std::map<std::string, int64_t>& counts() const { return counts_; }

 private:
  void count(const History& history, bool resumed);

  bool bunches_faults_;  // for the seeds that have bursts
  std::optional<Reference> reference_;
  std::map<std::string, int64_t> counts_;
};

}  // namespace cleave::sim
