#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/train/trainer_state.h"

namespace cleave {

// One trainer's place in the data of one call of train.
//
// A pass is one round, unless some trainer is absent at its end: the others then go round again,
// on that one's share. A stream is an endless series of brief rounds, each of which ends for a
// trainer as soon as it has no batch. So the trainers that have data never wait long for the
// others, and while none has any, they all still meet, hear of a stop, and save.
class DataCursor {
 public:
  static std::unique_ptr<DataCursor> open(TrainerState& state, BatchSource& batches,
                                          const TrainOptions& options);
  virtual ~DataCursor() = default;

  // Before the first round. Throws if it cannot be told what has been trained on.
  virtual void recognize() {}
  virtual void begin_round() = 0;
  // One part for each of `positions`. It is empty at the end of the round.
  virtual std::vector<BatchPart> next_parts();
  virtual void complete_pass() {}
  // The trainers that came to the end of the last round, in order.
  virtual void note_readers(const std::vector<int>& /*ranks*/) {}

  // Whether other processes can read this trainer's batches, and it theirs. The next three need
  // that.
  [[nodiscard]] virtual bool has_stand_ins() const { return false; }
  // From the next round on.
  // NOLINTNEXTLINE(performance-unnecessary-value-param)
  virtual void stand_in_for(std::vector<int> /*ranks*/) {}
  virtual void go_back(const std::vector<wire::Position>& /*positions*/) {}
  // The batch before that position, which is another trainer's unless no round has begun.
  virtual BatchPart read_again(const wire::Position& /*after*/) { return {}; }

  // The passes that are complete.
  [[nodiscard]] int64_t epoch() const { return position_.epoch(); }
  // Those of them that this run of the script has made, before any restart too. Nothing if the data
  // may not be what it made them over.
  [[nodiscard]] std::optional<int64_t> passes_in_run() const {
    return earlier_ ? std::optional(epoch() - *earlier_) : std::nullopt;
  }
  // After the batches that it has given: this trainer's, and then those that it stands in for.
  [[nodiscard]] const wire::Position& position() const { return position_; }
  [[nodiscard]] virtual std::vector<wire::Position> positions() const { return {position_}; }
  // Whether the batches are this trainer's own, so that no other can stand in for it.
  [[nodiscard]] bool is_iterable() const { return position_.source().empty(); }
  [[nodiscard]] bool is_stream() const { return !position_.stream().empty(); }

 protected:
  explicit DataCursor(BatchSource& batches) : batches_(&batches) {}
  // For a cursor that has one part.
  virtual std::optional<Feed> next() { return std::nullopt; }

  BatchSource* batches_;
  wire::Position position_;
  std::optional<int64_t> earlier_;  // the passes of earlier runs
};

}  // namespace cleave
