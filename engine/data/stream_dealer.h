#pragma once

#include <chrono>
#include <memory>
#include <stop_token>

#include "engine/data/dealer.h"
#include "engine/data/stream_reader.h"

namespace cleave::data {

// Cuts one trainer's part of a stream into batches, as the samples come.
class StreamDealer final : public ParcelFiller {
 public:
  // The reading must outlive the dealer.
  StreamDealer(const Reading& reading, int64_t batch_size, Pass pass, std::stop_token stop)
      : reading_(reading),
        batch_size_(batch_size),
        pass_(std::move(pass)),
        stop_(std::move(stop)) {}

  // Waits for a batch, and adds all that are ready, each with its step. False once it is stopped.
  bool fill(Parcel& parcel) override;

 private:
  using Clock = std::chrono::steady_clock;

  void end_batch(Parcel& parcel);

  const Reading& reading_;
  int64_t batch_size_;
  Pass pass_;
  std::stop_token stop_;
  std::unique_ptr<StreamReader> reader_;
  Parcel batch_;
  int64_t sources_ = 0;  // how often its samples' source changes
  Clock::time_point begun_at_;
};

}  // namespace cleave::data
