#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace cleave {

// Zeroed memory that starts on a cache line. A large block costs nothing until it is touched, and
// then comes in huge pages, which spare random lookups most of their TLB misses.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes);
  Pages(Pages&& other) noexcept { *this = std::move(other); }
  Pages& operator=(Pages&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(released_, other.released_);
    return *this;
  }
  ~Pages();

  template <typename T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(data_);
  }
  // Hands back to the system what it can of the first `bytes`, which must not be used again.
  void release_front(size_t bytes);

 private:
  std::byte* data_ = nullptr;
  size_t size_ = 0;
  size_t released_ = 0;
};

// Records of `width` zeroed elements that never move: each chunk holds twice as many as the last.
template <typename T>
class ChunkedArray {
 public:
  explicit ChunkedArray(size_t width = 1) : width_(width) {}

  T* operator[](size_t record) const {
    const size_t chunk = std::bit_width((record + kFirstChunk) / (2 * kFirstChunk));
    const size_t within = record + kFirstChunk - (kFirstChunk << chunk);
    return chunks_[chunk].template as<T>() + (within * width_);
  }

  void reserve(size_t records) {
    while ((kFirstChunk << chunks_.size()) - kFirstChunk < records) {
      chunks_.emplace_back((kFirstChunk << chunks_.size()) * width_ * sizeof(T));
    }
  }

 private:
  static constexpr size_t kFirstChunk = 16;

  size_t width_;
  std::vector<Pages> chunks_;
};

}  // namespace cleave
