#pragma once

#include <optional>
#include <vector>

#include "rpc/wire/archive.h"

namespace cleave {

// The coordinator's account of a sync job's calls of train, from 1. A trainer that returns runs the
// script from its start. It is told what the others saw before each call, so that it takes their
// way through the script, and comes to the very call that they are in.
class CallLog {
 public:
  [[nodiscard]] uint64_t latest() const { return calls_.size(); }
  // The first trainer to begin a call counts.
  void begin(uint64_t number, const wire::TrainCall& call) {
    if (number == latest() + 1) calls_.push_back(call);
  }
  void note_last_epoch(int64_t epoch) {
    if (!calls_.empty() && !calls_.back().has_last_epoch()) calls_.back().set_last_epoch(epoch);
  }
  [[nodiscard]] std::optional<wire::TrainCall> at(uint64_t number) const {
    if (number < 1 || number > latest()) return std::nullopt;
    return calls_[number - 1];
  }
  void transfer(Archive& archive) { archive(calls_); }

 private:
  std::vector<wire::TrainCall> calls_;
};

}  // namespace cleave
