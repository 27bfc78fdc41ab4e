#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <vector>

#include "engine/data/order.h"
#include "engine/data/source_samples.h"

namespace cleave::data {

// Where the thread that reads ahead gets its samples.
class ParcelFiller {
 public:
  virtual ~ParcelFiller() = default;

  // False if no more will follow.
  virtual bool fill(Parcel& parcel) = 0;
};

// Puts the samples of one pass in their order, and deals out one trainer's.
class Dealer final : public ParcelFiller {
 public:
  // The reading must outlive the dealer, and the dealer the tags of the samples that it has dealt.
  Dealer(const Reading& reading, const Order& order, Pass pass, std::stop_token stop);
  Dealer(const Dealer&) = delete;
  Dealer& operator=(const Dealer&) = delete;
  ~Dealer() override;

  // Adds samples until the parcel is full. False at the end of the pass, where the last batch may
  // have no sample that ends it.
  bool fill(Parcel& parcel) override;

 private:
  // Gives the next sample of some order, which lasts until the next call. False at the end, and
  // from then on.
  using Draw = std::function<bool(SampleView&)>;
  struct Held {
    std::string bytes;
    SampleTag tag;
  };
  class Shuffle;

  static Draw without(std::span<const Deal> deals, const std::function<Draw()>& open);
  Draw open_stream(int stream, int streams);
  Draw open_pass();
  void begin_batch();
  bool take(SampleView& sample);

  const Reading& reading_;
  Order order_;
  Pass pass_;
  std::stop_token stop_;
  std::vector<std::shared_ptr<const Binding>> bindings_;
  Draw draw_;

  int64_t batches_ = 0;
  int64_t left_in_batch_ = 0;
  bool is_own_batch_ = false;

  // To see an even end coming, two steps' samples wait in a ring.
  std::vector<Held> ring_;
  Held taken_;
  size_t head_ = 0;
  int64_t queued_ = 0;
  int64_t left_at_step_ = 0;
};

}  // namespace cleave::data
