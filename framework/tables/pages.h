#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace cleave {

// Huge pages spare random lookups most of their TLB misses. Each is the size of the least block
// that gets them.
enum class PageSize : size_t { kHuge = 1U << 20U, kHugeIfLarge = 16U << 20U, kSmall = SIZE_MAX };

// Zeroed memory that starts on a cache line. A large block costs nothing until it is touched.
class Pages {
 public:
  Pages() = default;
  Pages(size_t bytes, PageSize page_size);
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
  // The same for all bytes from `first` on, which can be used again and then have any value.
  void release_from(size_t first);

 private:
  std::byte* data_ = nullptr;
  size_t size_ = 0;
  size_t released_ = 0;
};

// Records of `width` elements that never move: each chunk holds twice as many as the last.
template <typename T>
class ChunkedArray {
 public:
  ChunkedArray(size_t width, PageSize page_size) : width_(width), page_size_(page_size) {}

  T* operator[](size_t record) const {
    const size_t chunk = chunk_of(record);
    return chunks_[chunk].template as<T>() + ((record - first_of(chunk)) * width_);
  }

  void reserve(size_t records) {
    while (first_of(chunks_.size()) < records) {
      chunks_.emplace_back((kFirstChunk << chunks_.size()) * width_ * sizeof(T), page_size_);
    }
  }

  // Hands back the memory of the records from this one on.
  void release_from(size_t record) {
    const size_t chunk = chunk_of(record);
    if (chunk >= chunks_.size()) return;
    chunks_.resize(chunk + 1);
    chunks_[chunk].release_from((record - first_of(chunk)) * width_ * sizeof(T));
  }

 private:
  static constexpr size_t kFirstChunk = 16;

  static size_t chunk_of(size_t record) {
    return std::bit_width((record + kFirstChunk) / (2 * kFirstChunk));
  }
  static size_t first_of(size_t chunk) { return (kFirstChunk << chunk) - kFirstChunk; }

  size_t width_;
  PageSize page_size_;
  std::vector<Pages> chunks_;
};

}  // namespace cleave
