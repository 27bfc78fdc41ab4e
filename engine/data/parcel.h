#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <string_view>
#include <vector>

#include "engine/data/binding.h"
#include "framework/base/marks.h"
#include "framework/runtime/buffer.h"

namespace cleave::data {

// Where a sample comes from, and what its bytes are.
struct SampleTag {
  enum Form : uint8_t { kText, kPacked, kFault };  // the bytes of a fault are its message

  const Binding* binding = nullptr;
  // One word, since to copy what was just written in parts stalls a processor.
  int64_t line : 55 = 0;
  Form form : 8 = kText;
  bool ends_batch : 1 = false;
};

struct SampleView {
  std::string_view bytes;
  SampleTag tag;
};

// What goes with each batch of a stream.
struct StreamStep {
  Marks marks;                                    // that the batch moves
  std::vector<std::shared_ptr<const void>> held;  // what its samples' tags point to
};

// Samples that go from thread to thread together.
class Parcel {
 public:
  // Enough to be worth a thread's start, and little enough to stay in its cache.
  static constexpr size_t kFullBytes = size_t{3} << 18U;
  static constexpr size_t kFullSamples = 8192;

  [[nodiscard]] size_t size() const { return items_.size(); }
  [[nodiscard]] SampleView at(size_t place) const {
    const size_t start = place == 0 ? 0 : items_[place - 1].end;
    return {{data() + start, items_[place].end - start}, items_[place].tag};
  }
  [[nodiscard]] std::string_view all_bytes() const { return {data(), end_}; }
  [[nodiscard]] bool is_full() const { return end_ >= kFullBytes || size() >= kFullSamples; }
  [[nodiscard]] bool has_text() const { return has_text_; }

  void add(const SampleView& sample) {
    append(sample.bytes);
    end_sample(sample.tag);
  }

  // These build a sample in parts.
  void append(std::string_view bytes) {
    if (bytes.empty()) return;
    if (end_ + bytes.size() > capacity_) grow(end_ + bytes.size());
    std::memcpy(data() + end_, bytes.data(), bytes.size());
    end_ += bytes.size();
    // Another core read this memory last, and would be slow to give it up line by line.
    constexpr size_t kAhead = 2048;
    const size_t last = std::min(end_ + kAhead, capacity_);
    for (; fetched_ < last; fetched_ += 64) __builtin_prefetch(data() + fetched_, 1);
  }
  [[nodiscard]] char* sample_start() const { return data() + start(); }
  void drop_sample() { end_ = start(); }
  void end_sample(SampleTag tag) {
    Item& item = items_.emplace_back();
    item.tag = tag;
    item.end = end_;
    has_text_ |= tag.form == SampleTag::kText;
  }

  // Of its samples. It keeps its memory.
  void clear() {
    items_.clear();
    end_ = fetched_ = 0;
    has_text_ = false;
  }

  // Those that lines have named, and that their layouts lack.
  Names new_columns;
  std::vector<StreamStep> steps;  // of a stream, whose parcels hold whole batches

 private:
  struct Item {
    SampleTag tag;
    size_t end = 0;
  };

  [[nodiscard]] char* data() const {
    return capacity_ == 0 ? nullptr : reinterpret_cast<char*>(bytes_.data());
  }
  [[nodiscard]] size_t start() const { return items_.empty() ? 0 : items_.back().end; }
  void grow(size_t bytes) {
    Buffer larger(std::max(2 * bytes, kFullBytes + (kFullBytes / 3)));
    if (end_ > 0) std::memcpy(larger.data(), data(), end_);
    bytes_ = std::move(larger);
    capacity_ = bytes_.capacity();
    items_.reserve(kFullSamples / 2);
  }

  Buffer bytes_;
  size_t capacity_ = 0;
  size_t end_ = 0;
  size_t fetched_ = 0;
  std::vector<Item> items_;
  bool has_text_ = false;
};

}  // namespace cleave::data
