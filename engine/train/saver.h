#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "framework/runtime/value.h"
#include "rpc/client/save.h"

namespace cleave {

struct TrainerState;

// A trainer's saves, from the first to the one with which it ends.
class Saver {
 public:
  explicit Saver(TrainerState& state) : state_(&state) {}

  // Before each step, and after one that failed for a NaN or an overflow.
  void note_batch(const Feed& feed);
  void note_bad_batch() { last_batch_was_bad_ = true; }

  // By a trainer that acts for all. Throws if training has diverged. A large save that is periodic
  // goes on behind the steps.
  void save(const std::filesystem::path& folder, bool periodic = false);
  // Waits for any such save, and notes its failure.
  void settle();
  // These save to checkpoint_dir, if there is one. The second notes a failure and goes on.
  void save_jointly(bool periodic = false);
  void save_periodically();
  // These two save what has not been, and leave. The first throws if any save has failed.
  void leave();
  void fail_job(const std::string& cause);

 private:
  // The largest of the losses on probe_; NaN if there is none.
  [[nodiscard]] double probe_loss();
  void note_failure(const std::string& error, bool reports);

  TrainerState* state_;
  // One of the first batches, and the first finite loss that the model was seen to have on it.
  std::optional<Feed> probe_;
  std::optional<double> first_loss_;
  int probes_tried_ = 0;
  bool last_batch_was_bad_ = false;
  int64_t failed_saves_ = 0;
  std::string first_failure_;
  std::unique_ptr<remote::Save> behind_;
};

}  // namespace cleave
