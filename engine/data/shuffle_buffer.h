#pragma once

#include <absl/container/node_hash_map.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <string>
#include <vector>

#include "engine/data/parcel.h"
#include "framework/runtime/buffer.h"

namespace cleave::data {

// Holds samples at numbered places. They lie in slots of one size, which the first ones decide, so
// that a place can be fetched from its number alone and replaced without an allocation.
class ShuffleBuffer {
 public:
  explicit ShuffleBuffer(size_t most_samples) : most_samples_(most_samples) {}

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] SampleView at(size_t place) const {
    const Head& head = head_at(place);
    return {{head.size <= room_ ? bytes_at(place) : long_ones_.at(place).data(), head.size},
            head.tag};
  }

  void put(size_t place, const SampleView& sample) {
    Head& head = head_at(place);
    if (sample.bytes.size() > room_) {
      long_ones_[place] = std::string(sample.bytes);
    } else {
      if (head.size > room_) long_ones_.erase(place);
      std::ranges::copy(sample.bytes, bytes_at(place));
    }
    head = {sample.tag, sample.bytes.size()};
  }

  void push_back(const SampleView& sample) {
    if (size_ == slots_) grow();
    new (&head_at(size_)) Head;
    put(size_++, sample);
  }
  void pop_back() { long_ones_.erase(--size_); }

  // The buffer is far larger than the cache.
  void prefetch(size_t place) const {
    constexpr size_t kCacheLineBytes = 64;
    const size_t bytes = std::min(room_, 16 * kCacheLineBytes) + sizeof(Head);
    const char* slot = bytes_at(std::min(place, size_ - 1)) - sizeof(Head);
    for (size_t i = 0; i < bytes; i += kCacheLineBytes) __builtin_prefetch(slot + i, 1);
    __builtin_prefetch(slot + bytes - 1, 1);
  }

 private:
  struct Head {
    SampleTag tag;
    size_t size = 0;
  };

  [[nodiscard]] Head& head_at(size_t place) const {
    return *reinterpret_cast<Head*>(memory_.data() + (place * (sizeof(Head) + room_)));
  }
  [[nodiscard]] char* bytes_at(size_t place) const {
    return reinterpret_cast<char*>(&head_at(place) + 1);
  }

  void grow() {
    constexpr size_t kSamplesThatTell = 256;
    constexpr size_t kFirstBytes = size_t{64} << 20U;
    ShuffleBuffer larger(most_samples_);
    larger.slots_ = kSamplesThatTell;
    if (size_ > 0) {
      std::vector<size_t> sizes(size_);
      for (size_t place = 0; place < size_; ++place) sizes[place] = head_at(place).size;
      std::ranges::sort(sizes);
      const size_t middle = sizes[size_ / 2];
      const size_t room = std::min((2 * sizes[size_ * 19 / 20]) - middle, 2 * middle);
      larger.room_ = (room + alignof(Head) - 1) / alignof(Head) * alignof(Head);
      larger.slots_ =
          std::min(most_samples_, std::max(2 * size_, kFirstBytes / (sizeof(Head) + room)));
    }
    larger.memory_ = Buffer(larger.slots_ * (sizeof(Head) + larger.room_));
    for (size_t place = 0; place < size_; ++place) larger.push_back(at(place));
    *this = std::move(larger);
  }

  size_t most_samples_;
  size_t size_ = 0;
  size_t slots_ = 0;
  size_t room_ = 0;  // in a slot, after its head
  Buffer memory_;
  absl::node_hash_map<size_t, std::string> long_ones_;
};

}  // namespace cleave::data
