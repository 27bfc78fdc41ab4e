#pragma once

#include <absl/container/btree_map.h>
#include <absl/functional/function_ref.h>

#include <cstdint>
#include <span>
#include <vector>

#include "framework/tables/disk.h"
#include "framework/tables/row_layout.h"

namespace cleave {

// Rows on disk, with their stamps. To find one takes one read, and about three bytes of memory.
//
// A bucket holds a range of the ids' hashes in a run of pages. Rows are appended to it, and memory
// has only 16 bits of each one's hash, at its position. A row that is taken out just loses that
// tag. A bucket that is full is written anew without those, and is split if many rows remain.
class ColdRows {
 public:
  // Where a row may be. It holds until the next `put`.
  struct Place {
    ColdRows* rows;
    int64_t page;  // the offset
    size_t within;
    uint16_t* tag;

    void remove() const;
  };
  using Visit = absl::FunctionRef<void(const float* row, const Place& place)>;

  ColdRows(const RowLayout& layout, Disk& disk);
  ColdRows(const ColdRows&) = delete;
  ColdRows& operator=(const ColdRows&) = delete;
  ~ColdRows();

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] size_t memory_bytes() const { return memory_bytes_; }

  // Appends each place that may hold the id's row. There is seldom a wrong one.
  void add_places(int64_t id, std::vector<Place>& places);
  // The places can be of several objects, of one table.
  static void read(std::span<const Place> places, Visit visit);
  // Visits the rows of the ids whose mix_bits are from `first` to `last`, and maybe others.
  void for_each(uint64_t first, uint64_t last, Visit visit);
  // Adds rows that it does not have, and may drop those that have expired by that step. If it
  // throws, nothing has changed.
  void put(std::span<const float* const> rows, int64_t step);

 private:
  struct Bucket {
    int64_t offset = 0;
    std::vector<uint16_t> tags;  // for whole pages; 0 where there is no row
  };
  struct Keyed {
    uint64_t key;
    const float* row;
  };
  class Writer;
  using Buckets = absl::btree_map<uint64_t, Bucket>;  // by their least key

  [[nodiscard]] size_t bucket_bytes() const { return page_bytes_ * bucket_pages_; }
  [[nodiscard]] Place place_of(Bucket& bucket, size_t position);
  [[nodiscard]] const float* row_at(const std::byte* page, size_t within) const;
  void check(const std::byte* page, int64_t offset) const;
  // `pages` keeps the rows, and has room for a bucket.
  void read_bucket(Bucket& bucket, std::byte* pages, Visit visit);
  // Writes new buckets for the keys from `first` on.
  void deal(uint64_t first, std::span<const Keyed> rows, Writer& writer, Buckets& changed);
  void commit(Buckets changed);

  const RowLayout* layout_;
  Disk* disk_;
  size_t row_bytes_;
  size_t page_bytes_;
  size_t page_rows_;
  size_t bucket_pages_;
  Buckets buckets_;
  size_t size_ = 0;
  size_t memory_bytes_ = 0;
};

}  // namespace cleave
