#include "engine/data/dealer.h"

#include <algorithm>
#include <array>
#include <deque>

#include "engine/data/remainder.h"
#include "engine/data/shuffle_buffer.h"

namespace cleave::data {
namespace {

constexpr size_t kMostShuffleBytes = size_t{256} << 20U;
constexpr size_t kDrawsAhead = 8;

}  // namespace

// The samples of some sources, through the shuffle buffer.
class Dealer::Shuffle {
 public:
  Shuffle(Dealer& dealer, int stream, int streams)
      : dealer_(dealer), order_(dealer.order_), random_(order_.seed, dealer.pass_.epoch) {
    // Saved positions depend on which numbers go to the files' order: those after the first three.
    const auto draw_ahead = [&](std::span<uint64_t> some) {
      for (uint64_t& bits : some) bits = random_.bits();
    };
    draw_ahead(std::span(draws_).first(3));
    const auto places = order_.places(std::ssize(dealer.reading_.sources), random_);
    for (int64_t i = stream; i < std::ssize(places); i += streams) unopened_.push_back(places[i]);
    draw_ahead(std::span(draws_).subspan(3));
  }

  bool draw(SampleView& drawn) {
    if (order_.shuffle_buffer == 0) return read(drawn);
    while (!is_filled_) {
      is_filled_ = std::cmp_equal(buffer_.size(), order_.shuffle_buffer) ||
                   buffer_bytes_ > kMostShuffleBytes || !read(newcomer_);
      if (is_filled_) break;
      buffer_bytes_ += newcomer_.bytes.size();
      buffer_.push_back(newcomer_);
    }
    // The last draw's sample has been used, so its place can be taken.
    if (vacated_ != SIZE_MAX) buffer_.put(std::exchange(vacated_, SIZE_MAX), newcomer_);
    if (std::exchange(is_draining_, false)) buffer_.pop_back();
    if (buffer_.size() == 0) return false;
    is_draining_ = !read(newcomer_);
    const size_t others = buffer_.size() - static_cast<size_t>(is_draining_);
    if (is_draining_) newcomer_ = buffer_.at(others);
    const size_t place = next_place(others + 1);
    if (place < others) vacated_ = place;
    drawn = place < others ? buffer_.at(place) : newcomer_;
    return true;
  }

 private:
  bool read(SampleView& sample) {
    while (true) {
      if (samples_ && samples_->next(sample)) {
        if (order_.includes(source_, place_in_source_++)) return true;
        continue;
      }
      samples_.reset();
      if (unopened_.empty()) return false;
      source_ = unopened_.front();
      unopened_.pop_front();
      place_in_source_ = 0;
      const Reading& reading = dealer_.reading_;
      samples_ = SourceSamples::open(reading, reading.sources[source_], {true, dealer_.stop_});
      if (samples_) dealer_.bindings_.push_back(samples_->binding());
    }
  }

  // Draws are made some turns early, so that their places can be fetched in time.
  size_t next_place(size_t places) {
    const uint64_t later = random_.bits();
    buffer_.prefetch(later % places);
    return std::exchange(draws_[turn_++ % kDrawsAhead], later) % places;
  }

  Dealer& dealer_;
  const Order& order_;
  Random random_;

  std::deque<int64_t> unopened_;
  int64_t source_ = 0;
  int64_t place_in_source_ = 0;
  std::unique_ptr<SourceSamples> samples_;

  ShuffleBuffer buffer_{static_cast<size_t>(order_.shuffle_buffer)};
  std::array<uint64_t, kDrawsAhead> draws_{};
  size_t turn_ = 0;
  size_t buffer_bytes_ = 0;
  bool is_filled_ = false;
  // It is the next sample of the sources or, once those have ended, the last of the buffer.
  SampleView newcomer_;
  bool is_draining_ = false;
  size_t vacated_ = SIZE_MAX;
};

Dealer::Dealer(const Reading& reading, const Order& order, Pass pass, std::stop_token stop)
    : reading_(reading), order_(order), pass_(std::move(pass)), stop_(std::move(stop)) {}

Dealer::~Dealer() = default;

bool Dealer::fill(Parcel& parcel) {
  SampleView sample;
  if (!draw_) {
    draw_ = open_pass();
    const int64_t wanted = order_.even_end ? 2 * order_.batch_size * pass_.world_size : 0;
    for (; queued_ < wanted && draw_(sample); ++queued_)
      ring_.push_back({std::string(sample.bytes), sample.tag});
  }
  while (!parcel.is_full()) {
    if ((order_.even_end && queued_ == 0) || stop_.stop_requested()) return false;
    while (left_in_batch_ == 0) begin_batch();
    if (!take(sample)) return false;
    --left_in_batch_;
    if (is_own_batch_)
      parcel.add({sample.bytes,
                  {sample.tag.binding, sample.tag.line, sample.tag.form, left_in_batch_ == 0}});
  }
  return true;
}

void Dealer::begin_batch() {
  const int64_t number = batches_++;
  const int rank = static_cast<int>(number % pass_.world_size);
  is_own_batch_ = rank == pass_.rank && number / pass_.world_size >= pass_.first_batch;
  if (rank == 0) left_at_step_ = order_.even_end ? queued_ : INT64_MAX;
  left_in_batch_ = order_.batch_samples(left_at_step_, rank, pass_.world_size);
}

// Draws, through the ring if there is one.
bool Dealer::take(SampleView& sample) {
  if (!order_.even_end) return draw_(sample);
  Held& head = ring_[head_];
  if (++head_ == ring_.size()) head_ = 0;
  std::swap(taken_, head);
  if (draw_(sample)) {
    head.bytes = sample.bytes;
    head.tag = sample.tag;
  } else {
    --queued_;
  }
  sample = {taken_.bytes, taken_.tag};
  return true;
}

// The samples that these deals have left of an order.
Dealer::Draw Dealer::without(std::span<const Deal> deals, const std::function<Draw()>& open) {
  if (deals.empty()) return open();
  Remainder remainder(deals, [&](int64_t most) {
    const Draw draw = open();
    int64_t count = 0;
    for (SampleView sample; count < most && draw(sample);) ++count;
    return count;
  });
  return [remainder, draw = open()](SampleView& sample) mutable {
    while (draw(sample)) {
      if (remainder.is_next_left()) return true;
    }
    return false;
  };
}

// One of the `streams` that the files make, or with no shard_files the only one.
Dealer::Draw Dealer::open_stream(int stream, int streams) {
  const auto shuffle = std::make_shared<Shuffle>(*this, stream, streams);
  return [shuffle](SampleView& sample) { return shuffle->draw(sample); };
}

// With shard_files, each trainer has a stream of its own as long as their number stays the same.
// After that, what is left of all the streams is dealt out in batches.
Dealer::Draw Dealer::open_pass() {
  const std::vector<Deal>& deals = pass_.earlier;
  if (!order_.shard_files) return without(deals, [this] { return open_stream(0, 1); });
  const int streams = deals.empty() ? pass_.world_size : static_cast<int>(deals[0].batches.size());
  const auto own = std::span(deals.begin(), std::ranges::find_if(deals, [&](const Deal& deal) {
                               return std::ssize(deal.batches) != streams;
                             }));
  const auto open_rest = [this, own, streams](int stream) {
    std::vector<Deal> alone;
    for (const Deal& deal : own) alone.push_back({deal.batching, {deal.batches[stream]}});
    return without(alone, [&] { return open_stream(stream, streams); });
  };
  if (own.size() == deals.size() && streams == pass_.world_size) {
    pass_.world_size = 1;
    return open_rest(std::exchange(pass_.rank, 0));
  }
  return without(std::span(deals).subspan(own.size()), [&]() -> Draw {
    return [open_rest, streams, stream = 0, draw = open_rest(0)](SampleView& sample) mutable {
      while (!draw(sample)) {
        if (stream + 1 == streams) return false;
        draw = open_rest(++stream);
      }
      return true;
    };
  });
}

}  // namespace cleave::data
