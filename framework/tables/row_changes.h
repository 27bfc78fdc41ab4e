#pragma once

#include <cstdint>
#include <vector>

#include "framework/tables/row_index.h"

namespace cleave {

// Some rows of a stripe, with the id that each had when it was added.
class RowSet {
 public:
  using Row = RowIndex::Row;
  struct [[gnu::packed]] Entry {
    int64_t id;
    Row row;
  };

  // The rows from 1 to `last`, none of which is listed.
  static RowSet up_to(Row last) {
    RowSet all;
    all.bits_.assign(size_t{last} + 1, true);
    all.size_ = last;
    return all;
  }

  void add(int64_t id, Row row) {
    if (row >= bits_.size()) bits_.resize(size_t{row} + 1 + (row / 8));
    if (bits_[row]) return;
    bits_[row] = true;
    ++size_;
    listed_.push_back({id, row});
  }
  // False if it was not there.
  bool remove(Row row) {
    if (row >= bits_.size() || !bits_[row]) return false;
    bits_[row] = false;
    --size_;
    return true;
  }

  [[nodiscard]] size_t size() const { return size_; }
  // All that were ever added. A row can be there twice.
  [[nodiscard]] const std::vector<Entry>& listed() const { return listed_; }

 private:
  std::vector<bool> bits_;
  std::vector<Entry> listed_;
  size_t size_ = 0;
};

// What has happened to a stripe since its last snapshot.
struct RowChanges {
  RowSet changed;
  std::vector<int64_t> gone;  // some may have come back
};

// Rows as they are stored, outside any table.
struct CopiedRows {
  std::vector<int64_t> ids;
  std::vector<float> floats;

  void add(int64_t id, const float* row, size_t width) {
    ids.push_back(id);
    floats.insert(floats.end(), row, row + width);
  }
};

// A stripe's part of a snapshot.
struct FrozenRows {
  RowSet unread;      // and still as they were
  CopiedRows copies;  // of unread rows that have changed since
};

}  // namespace cleave
