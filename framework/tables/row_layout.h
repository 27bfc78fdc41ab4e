#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "framework/tables/initializer.h"
#include "framework/tables/row_dtype.h"
#include "framework/tables/sharding.h"

namespace cleave {

inline constexpr size_t kLineFloats = 16;  // in a cache line

// What follows a row's values in a table that can drop rows, or move them to disk.
struct [[gnu::packed, gnu::may_alias]] Stamp {
  static constexpr int64_t kAbsent = std::numeric_limits<int64_t>::min();
  static constexpr uint32_t kMostUses = std::numeric_limits<int32_t>::max();

  int64_t id;           // a free row holds the number of the next free one
  int64_t updated;      // the last step that did, or kAbsent if this is no row of the table
  uint32_t uses : 31;   // the steps that have updated it
  uint32_t wanted : 1;  // it was asked for, and so should stay in memory for now

  void note_update(int64_t step) {
    *this = {id, step, std::min(uses + 1U, kMostUses) & kMostUses, 0};
  }
  // How useful it is to keep. A division rounds alike everywhere.
  [[nodiscard]] double worth(int64_t step) const {
    return static_cast<double>(uses) / static_cast<double>(step - updated + 1);
  }
};

// Where a table's columns lie in a row, and the attributes that bound its size.
struct RowLayout {
  struct Column {
    size_t offset;  // in floats
    size_t width;
    RowDtype dtype;
    InitialValues initializer;

    // As floats, whatever its dtype.
    void get(std::span<const float* const> rows, float* out) const;
  };

  // The table's variable, then its slots'.
  RowLayout(std::span<const Var* const> vars, uint64_t seed, bool needs_stamps,
            bool in_bytes = false);

  [[nodiscard]] Stamp& stamp(const float* row) const {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
    return *reinterpret_cast<Stamp*>(const_cast<float*>(row) + value_floats);
  }
  [[nodiscard]] bool can_drop() const { return expire_after || max_rows; }
  // Throws if a number is beyond the column's range.
  void set(float* row, int column, const float* values) const;
  // Only for a table with stamps.
  [[nodiscard]] bool is_live(const float* row, int64_t step) const {
    const int64_t updated = stamp(row).updated;
    return expire_after ? updated >= step - *expire_after : updated != Stamp::kAbsent;
  }
  [[nodiscard]] size_t quota(uint32_t shard) const { return quota_of(shard, shards, *max_rows); }
  // The sum of the squares of column 0.
  [[nodiscard]] float size_of_values(const float* row) const;
  // Gives the columns from `first_column` on their initial values.
  void initialize(std::span<const InitialValues::Row> rows, size_t first_column) const;

  std::string name;
  std::vector<Column> columns;
  int64_t admit_after;
  std::optional<int64_t> expire_after;
  std::optional<int64_t> max_rows;
  uint32_t shards;
  bool has_stamps;
  size_t value_floats = 0;
  size_t floats = 0;  // with the stamp
};

}  // namespace cleave
