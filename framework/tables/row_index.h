#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "framework/tables/pages.h"

namespace cleave {

// A hash map from any 64-bit id to a row's number, which is never 0. A lookup usually reads one
// cache line.
//
// It grows without a pause and without holding two copies. Buckets are in order of hash, so each
// insertion can carry a few more of them into the larger array: hashes below a boundary are in the
// new array, whose pages are touched as the boundary advances, and the old one's pages are handed
// back behind it.
class RowIndex {
 public:
  using Row = uint32_t;
  static constexpr Row kNone = 0;

  static constexpr size_t kMostAtOnce = 512;

  explicit RowIndex(PageSize page_size = PageSize::kHuge);

  [[nodiscard]] Row find(int64_t id) const;
  // The same for many, with their cache misses overlapped.
  void find(std::span<const int64_t> ids, std::span<Row> rows) const;
  // The same for up to kMostAtOnce ids, each in the one of these indexes that `which` names.
  static void find_each(std::span<const RowIndex* const> indexes, const uint8_t* which,
                        std::span<const int64_t> ids, Row* rows);
  // Gives the ids of the rows from `first` on, in one pass over an index that has erased none. The
  // pass is made of so many pieces, between which the index can grow.
  void invert(size_t first, std::span<int64_t> ids, uint32_t piece, uint32_t pieces) const;
  // For ids that are about to be found or inserted one by one.
  void prefetch(std::span<const int64_t> ids) const;
  // Spares an empty index its growth to that many ids.
  void reserve(size_t count);
  // The id must be absent.
  void insert(int64_t id, Row row);
  void insert(std::span<const int64_t> ids, std::span<const Row> rows);
  // The id must be present.
  void erase(int64_t id);

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] size_t bytes() const;

 private:
  struct alignas(64) Bucket {
    static constexpr int kEntries = 5;

    std::array<int64_t, kEntries> ids;
    std::array<Row, kEntries> rows;  // kNone marks a free entry
    uint32_t overflowed;             // entries that found this bucket full and are in a later one
  };

  struct Array {
    Array() = default;
    Array(size_t count, PageSize page_size);

    size_t buckets = 0;
    Pages pages;
  };

  struct Layout;

  [[nodiscard]] Layout layout() const;
  static Row match(const Bucket& bucket, int64_t id);
  static Row search(const Bucket* bucket, int64_t id);
  static void place(Bucket* bucket, int64_t id, Row row);
  static void search_all(const Bucket* const* homes, std::span<const int64_t> ids, Row* rows);
  void grow();
  void carry_some();

  PageSize page_size_;
  uint64_t salt_;
  size_t size_ = 0;
  Array current_;
  Array next_;          // has buckets only while growing
  size_t carried_ = 0;  // ids whose home in current_ is before this bucket are in next_
};

}  // namespace cleave
