#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "framework/ir/program.h"

namespace cleave {

// Rows keyed by any 64-bit id. A row is the table's values (column 0) followed by those of its
// optimizer slots. Rows never move. Bounds and padding are the caller's business. Only the const
// methods can run on several threads at once.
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
  // The memory in use, the index included.
  [[nodiscard]] int64_t bytes() const;

  // Copies one column of each id's row into `out`, in order. Makes no row.
  void read(std::span<const int64_t> ids, int column, Missing missing, std::span<float> out) const;
  // Gives the start of each id's row, making the missing ones with their initial values.
  void find_or_create(std::span<const int64_t> ids, std::span<float*> rows);
  // The same for an optimizer, which calls it with a step's distinct ids. The rows may be out of
  // cache: prefetch a few ahead.
  void find_for_update(std::span<const int64_t> ids, std::span<float*> rows);
  // Visits every row, in order of creation.
  void for_each(const std::function<void(int64_t id, const float* row)>& visit) const;
  void clear();

 private:
  class Rows;

  std::unique_ptr<Rows> rows_;
};

}  // namespace cleave
