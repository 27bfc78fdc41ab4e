#include "engine/data/stream_dealer.h"

#include <thread>

namespace cleave::data {
namespace {

// With no more samples at hand, a batch waits this long to fill. It keeps a trickle from making a
// step of each sample.
constexpr std::chrono::milliseconds kBatchLinger(100);
constexpr std::chrono::milliseconds kStreamPoll(10);
// Each file in a batch adds a mark to a message's header, whose size is limited.
constexpr int64_t kMostFilesInBatch = 4096;

}  // namespace

bool StreamDealer::fill(Parcel& parcel) {
  if (!reader_) {
    reader_ = reading_.stream->is_topic() ? read_topic(reading_, pass_, stop_)
                                          : read_files(reading_, pass_, stop_);
    pass_ = {};
  }
  while (!parcel.is_full() && !stop_.stop_requested()) {
    if (SampleView sample; reader_->next(sample)) {
      if (batch_.size() == 0) begun_at_ = Clock::now();
      if (batch_.size() == 0 || batch_.at(batch_.size() - 1).tag.binding != sample.tag.binding)
        ++sources_;
      batch_.add(sample);
      const bool has_many_files = sources_ == kMostFilesInBatch && !reading_.stream->is_topic();
      if (std::ssize(batch_) == batch_size_ || has_many_files) end_batch(parcel);
    } else if (batch_.size() > 0 && Clock::now() >= begun_at_ + kBatchLinger) {
      end_batch(parcel);
    } else if (parcel.size() > 0) {
      break;
    } else {
      std::this_thread::sleep_for(kStreamPoll);
    }
  }
  return !stop_.stop_requested();
}

void StreamDealer::end_batch(Parcel& parcel) {
  for (size_t place = 0; place < batch_.size(); ++place) {
    SampleView sample = batch_.at(place);
    sample.tag.ends_batch = place + 1 == batch_.size();
    parcel.add(sample);
  }
  parcel.steps.push_back(reader_->end_batch());
  batch_.clear();
  sources_ = 0;
}

}  // namespace cleave::data
