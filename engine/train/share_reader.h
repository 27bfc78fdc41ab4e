#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "engine/data/batch_source.h"
#include "rpc/wire/wire.pb.h"

namespace cleave {

// One trainer's part of a step's samples.
struct BatchPart {
  std::optional<Feed> feed;  // none if that trainer sits the step out
  Origins origins;
};

// Reads one trainer's share of a pass over a dataset. To start a file's pass in its middle means to
// read up to there, so it remembers enough batches to go back over a step that was interrupted.
class ShareReader {
 public:
  ShareReader(BatchSource& batches, bool remembers) : batches_(&batches), remembers_(remembers) {}
  explicit ShareReader(std::unique_ptr<BatchSource> batches)
      : owned_(std::move(batches)), batches_(owned_.get()), remembers_(true) {}

  // The position is in the pass's last deal. With a deal of 0, there is nothing to read.
  void seek(const wire::Pass& pass, const wire::Position& position);
  BatchPart next();
  // After the batches that `next` has given.
  [[nodiscard]] const wire::Position& position() const { return position_; }

 private:
  std::unique_ptr<BatchSource> owned_;
  BatchSource* batches_;
  bool remembers_;
  wire::Position position_;
  int64_t read_ = -1;             // from the source, which has been started unless this is -1
  std::deque<BatchPart> recent_;  // the last of those
};

}  // namespace cleave
