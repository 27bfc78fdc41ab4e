#pragma once

#include <vector>

#include "tests/rpc/simulator/attempt.h"

namespace cleave::sim {

// What a workload gives when nothing disturbs it.
struct Reference {
  // Throws unless that equals the local run, wherever the maths says so.
  explicit Reference(uint64_t seed);

  Workload workload;
  History calm;  // on one pserver
};

// Holds the attempts of one job, in order, against Cleave's promises.
class Judge {
 public:
  explicit Judge(const Reference& reference)
      : reference_(&reference), losses_(reference.workload.trainers()) {}

  // Throws if the attempt broke one. True if every trainer came to its end.
  bool accepts(const Setup& setup, const History& history);

 private:
  void check_ending(const Setup& setup, const History& history, const Ending& ending) const;
  void check_weights(const Ending& ending) const;
  void check_tally(const Ending& ending) const;

  const Reference* reference_;
  std::vector<int> losses_;  // how often an async job may have gone on without each trainer
  // An async push that is made again is of the values at that time.
  bool has_new_gradients_ = false;
};

}  // namespace cleave::sim
