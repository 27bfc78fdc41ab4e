#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "framework/ir/attrs.h"

namespace cleave {

class StripedRows;
class Table;

// Some rows of a table, column by column and as floats.
struct RowBatch {
  Ints ids;
  Ints ages;  // the steps since each one's last update, if the table can drop rows
  Ints uses;  // with max_rows
  std::vector<std::vector<float>> columns;
};

// What a delta has besides the rows that changed.
struct TableDelta {
  Ints gone;          // an id that is also among the rows has come back
  int64_t steps = 0;  // by which the other rows have aged
  int64_t rows_after = 0;
};

// A table as it was at one moment. Another thread can read it while the table goes on, which
// copies a row only if it changes that before it is read. A table has one snapshot at a time, and
// one that spills must not change meanwhile.
class TableSnapshot {
 public:
  enum class Kind : uint8_t {
    kAside,  // whole, and the next delta is as if this had not been taken
    kWhole,
    kDelta,  // whole if the last snapshot is unknown, or most rows have changed since
  };

  TableSnapshot(Table& table, Kind kind);
  TableSnapshot(const TableSnapshot&) = delete;
  TableSnapshot& operator=(const TableSnapshot&) = delete;
  ~TableSnapshot();

  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] const std::optional<TableDelta>& delta() const { return delta_; }
  // The ids that await admission and their counts, as Admission::take_changes gives them.
  [[nodiscard]] std::pair<Ints, Ints>& waiting() { return waiting_; }
  // Only once.
  void read(absl::FunctionRef<void(const RowBatch&)> visit);

 private:
  class Reader;

  std::shared_ptr<StripedRows> table_;
  int64_t step_;
  int64_t rows_ = 0;
  std::optional<TableDelta> delta_;
  std::pair<Ints, Ints> waiting_;
  std::vector<size_t> last_rows_;  // of each stripe
};

// Table::restore, from floats for each column. Those of which there are none keep their first
// values.
void restore_columns(Table& table, std::span<const int64_t> ids, std::span<const int64_t> ages,
                     std::span<const int64_t> uses,
                     std::span<const std::span<const float>> columns);

}  // namespace cleave
