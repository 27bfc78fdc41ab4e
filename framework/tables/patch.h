#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "framework/tables/row_index.h"
#include "framework/tables/table.h"

namespace cleave {

// Changes to a table that is being read, which are first gathered beside it.
class Table::Patch {
 public:
  explicit Patch(const Table& table);

  // Keeps those that differ from the table's. Each id can come once, here or in `remove`.
  void put(std::span<const int64_t> ids, std::span<const float> values);
  // Only for a table whose storage `erases`.
  void remove(std::span<const int64_t> ids);
  [[nodiscard]] int64_t rows() const { return std::ssize(ids_); }
  // How many of the table's rows `put` has not been given.
  [[nodiscard]] int64_t rows_not_put() const;
  // Removes those, given the sorted ids of all that it was.
  void keep_only(std::span<const int64_t> ids);

 private:
  friend class Table;

  // Replaces the rows that the table has found for these ids.
  void redirect(std::span<const int64_t> ids, std::span<float*> rows);
  // In short pieces, each of which it gives to `alone`.
  void apply(absl::FunctionRef<void(absl::FunctionRef<void()>)> alone);

  static constexpr RowIndex::Row kGone = UINT32_MAX;

  std::shared_ptr<StripedRows> table_;
  RowIndex index_{PageSize::kSmall};  // each id's place among the rows, plus one; or kGone
  std::vector<int64_t> ids_;
  ChunkedArray<float> rows_;  // without stamps
  std::vector<int64_t> gone_;
  int64_t known_ = 0;  // of the ids that were put, those that the table has
};

}  // namespace cleave
