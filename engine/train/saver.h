#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "framework/runtime/value.h"

namespace cleave {

struct TrainerState;

// A trainer's saves, from the first to the one with which it ends.
class Saver {
 public:
  explicit Saver(TrainerState& state) : state_(&state) {}

  // Before each step, and after one that failed for a NaN or an overflow.
  void note_batch(const Feed& feed);
  void note_bad_batch() { last_batch_was_bad_ = true; }

  // By a trainer that acts for all. Throws if training has diverged.
  void save(const std::filesystem::path& folder);
  // These save to checkpoint_dir, if there is one. The second notes a failure and goes on.
  void save_jointly(bool periodic = false);
  void save_periodically();
  // These two save what has not been, and leave. The first throws if any save has failed.
  void leave();
  void fail_job(const std::string& cause);

 private:
  // The largest of the losses on probe_; NaN if there is none.
  [[nodiscard]] double probe_loss();

  TrainerState* state_;
  // One of the first batches, and the first finite loss that the model was seen to have on it.
  std::optional<Feed> probe_;
  std::optional<double> first_loss_;
  int probes_tried_ = 0;
  bool last_batch_was_bad_ = false;
  int64_t failed_saves_ = 0;
  std::string first_failure_;
};

}  // namespace cleave
