#pragma once

#include <chrono>
#include <vector>

#include "engine/train/data_cursor.h"

namespace cleave {

// A trainer's place in a stream. The coordinator keeps a mark for each part of it, which a push
// moves as it is applied. The parts are divided among the trainers that ended the last round, so
// the first round is empty.
class StreamCursor final : public DataCursor {
 public:
  StreamCursor(TrainerState& state, BatchSource& batches, const TrainOptions& options);
  StreamCursor(const StreamCursor&) = delete;
  StreamCursor& operator=(const StreamCursor&) = delete;
  ~StreamCursor() override { batches_->end_pass(); }

  void begin_round() override;
  void note_readers(const std::vector<int>& ranks) override;

 private:
  using Clock = std::chrono::steady_clock;

  std::optional<Feed> next() override;

  PlanClient* client_;
  std::chrono::duration<Seconds> round_time_;
  std::vector<int> readers_;
  bool has_new_readers_ = false;
  std::optional<Clock::time_point> first_batch_at_;  // of the round
  // All of the round's, since a batch that is skipped has no push to carry its own.
  Marks moved_;
};

}  // namespace cleave
