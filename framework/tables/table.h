#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "framework/ir/program.h"

namespace cleave {

class Admission;
class Spill;
class StripedRows;
struct RowLayout;

// Where a table keeps its rows.
struct TableStorage {
  int threads = 1;  // that can make rows at once
  Spill* spill = nullptr;
  bool in_bytes = false;  // as RowDtype::kByte, if that is smaller. Only this changes any result
  bool erases = false;    // a patch can remove rows
};

// Rows keyed by any 64-bit id. A row is the table's values (column 0) followed by those of its
// optimizer slots. Bounds and padding are the caller's business. Only `read`, `get` and `set` can
// run on several threads at once.
//
// Three attributes of the variable bound its size. With `admit_after` = k, an id gets its row at
// the k-th step that updates it. With `expire_after` = n, a row that none of the last n + 1 steps
// updated is absent, whether or not its memory has been taken back yet. With `max_rows`, each
// logical shard has a quota, and a new row takes the place of one that is worth less.
class Table {
 public:
  // What to read for an id that has no row.
  enum class Missing : uint8_t { kInitialValue, kZeros };

  // Some of the ids of a call: their places among those, and their rows.
  struct Part {
    std::span<const uint32_t> places;
    std::span<const int64_t> ids;
    std::span<float* const> rows;
  };

  // The table's variable, then its slots'.
  Table(std::span<const Var* const> columns, uint64_t seed, const TableStorage& storage = {});
  Table(Table&&) noexcept;
  Table& operator=(Table&&) noexcept;
  ~Table();

  [[nodiscard]] const RowLayout& layout() const;
  [[nodiscard]] bool spills() const;
  [[nodiscard]] int64_t width(int column) const;
  // Where a column starts in a row, in floats.
  [[nodiscard]] int64_t offset(int column) const;
  [[nodiscard]] int64_t size() const;
  // With the expired rows that have not been dropped yet, and so with no pass over the table.
  [[nodiscard]] int64_t rows_held() const;
  [[nodiscard]] int64_t rows_on_disk() const;  // of those
  // The memory in use, the index included.
  [[nodiscard]] int64_t bytes() const;
  // About what so many more rows would add to that.
  [[nodiscard]] int64_t bytes_for(int64_t rows) const;
  // How many of these ids have no row in memory.
  [[nodiscard]] int64_t count_missing(std::span<const int64_t> ids) const;

  // Whether a call with these ids would wait for the disk. `fetch` does that part ahead.
  [[nodiscard]] bool needs_fetch(std::span<const int64_t> ids) const;
  void fetch(std::span<const int64_t> ids);

  // Copies one column of each id's row into `out`, in order. Makes no row.
  void read(std::span<const int64_t> ids, int column, Missing missing, std::span<float> out) const;
  // The same with initial values, and spares the next change its search if that has the same ids.
  void read_for_update(std::span<const int64_t> ids, int column, std::span<float> out);
  // Sets one column of each id's row, and makes the rows that are missing. With `max_rows`, other
  // rows make room: see check_quotas.
  void write(std::span<const int64_t> ids, int column, std::span<const float> values);
  // Gives an optimizer each id's row, in parts and on several threads. Each call is one step of the
  // table's life: make exactly one for each applied step, with its distinct ids, even if there are
  // none. An id that is not admitted gets a row that is thrown away. The rows may be out of cache.
  void update(std::span<const int64_t> ids, absl::FunctionRef<void(const Part& part)> change);
  void clear();

  // One column of these rows as floats, whatever its dtype.
  void get(std::span<const float* const> rows, int column, float* out) const;
  // Throws if a number is beyond the column's range.
  void set(float* row, int column, const float* values) const;

  // For a table that only serves, and has no slots. Gives the table as it will be with these
  // changes. The two share their rows, and both can be read.
  class Patch;
  [[nodiscard]] Table patched(std::unique_ptr<Patch> patch) const;
  // Moves any patch into the shared rows, once the other table is read no more. This one can be.
  void absorb_patch();
  // For such a table, when its rows are in other processes. Any thread may call `reader`.
  using Reader =
      std::function<void(std::span<const int64_t> ids, Missing missing, std::span<float> out)>;
  void read_through(Reader reader) { reader_ = std::move(reader); }

  // For checkpoints: see also TableSnapshot.
  // Makes restoring about that many rows into an empty table quicker.
  void reserve(int64_t rows);
  // Makes rows for ids that have none, and calls `fill`, which must set column 0, as `update`
  // would. Without ages all are 0, and without uses all are 1.
  void restore(std::span<const int64_t> ids, std::span<const int64_t> ages,
               std::span<const int64_t> uses, absl::FunctionRef<void(const Part& part)> fill);
  // After the last of those calls.
  void end_restore();
  [[nodiscard]] const Admission& admission() const;
  void restore_admission(std::span<const int64_t> ids, std::span<const int64_t> steps);

 private:
  friend class TableSnapshot;

  explicit Table(std::shared_ptr<StripedRows> rows);

  std::shared_ptr<StripedRows> rows_;
  std::unique_ptr<Patch> patch_;
  Reader reader_;
};

}  // namespace cleave
