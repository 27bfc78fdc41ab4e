#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "framework/ir/program.h"

namespace cleave {

class Admission;

// Rows keyed by any 64-bit id. A row is the table's values (column 0) followed by those of its
// optimizer slots. Rows never move. Bounds and padding are the caller's business. Only the const
// methods can run on several threads at once.
//
// Two attributes of the variable bound its size. With `admit_after` = k, an id gets its row at the
// k-th step that updates it. With `expire_after` = n, a row that none of the last n + 1 steps
// updated is absent, whether or not its memory has been taken back yet.
class Table {
 public:
  // What to read for an id that has no row.
  enum class Missing : uint8_t { kInitialValue, kZeros };

  // The table's variable, then its slots'.
  Table(std::span<const Var* const> columns, uint64_t seed);
  Table(Table&&) noexcept;
  Table& operator=(Table&&) noexcept;
  ~Table();

  [[nodiscard]] int64_t width(int column) const;
  // Where a column starts in a row, in floats.
  [[nodiscard]] int64_t offset(int column) const;
  [[nodiscard]] int64_t size() const;
  // With the expired rows that have not been swept yet, and so with no pass over the table.
  [[nodiscard]] int64_t rows_in_memory() const;
  // The memory in use, the index included.
  [[nodiscard]] int64_t bytes() const;
  // About what so many more rows would add to that.
  [[nodiscard]] int64_t bytes_for(int64_t rows) const;
  // How many of these ids have no row.
  [[nodiscard]] int64_t count_missing(std::span<const int64_t> ids) const;

  // Copies one column of each id's row into `out`, in order. Makes no row.
  void read(std::span<const int64_t> ids, int column, Missing missing, std::span<float> out) const;
  // The same with initial values, and spares the next change its search if that has the same ids.
  void read_for_update(std::span<const int64_t> ids, int column, std::span<float> out);
  // Gives the start of each id's row, making the missing ones with their initial values.
  void find_or_create(std::span<const int64_t> ids, std::span<float*> rows);
  // The same for an optimizer. Each call is one step of the table's life: make exactly one for each
  // applied step, with its distinct ids, even if there are none. Ids that are not admitted yet
  // share a row that is thrown away. The rows may be out of cache: prefetch a few ahead.
  void find_for_update(std::span<const int64_t> ids, std::span<float*> rows);
  // Visits every row, in an order that lasts until the table changes.
  void for_each(const std::function<void(int64_t id, const float* row)>& visit) const;
  void clear();

  // For checkpoints. A row's age is the number of steps since its last update.
  [[nodiscard]] bool expires() const;
  void for_each_age(const std::function<void(int64_t age)>& visit) const;
  // Makes restoring about that many rows into an empty table quicker.
  void reserve(int64_t rows);
  // Like find_or_create, but the caller must fill column 0. With no ages, all are 0.
  void restore(std::span<const int64_t> ids, std::span<const int64_t> ages, std::span<float*> rows);
  [[nodiscard]] const Admission& admission() const;
  void restore_admission(std::span<const int64_t> ids, std::span<const int64_t> steps);

 private:
  class Rows;

  std::unique_ptr<Rows> rows_;
};

}  // namespace cleave
