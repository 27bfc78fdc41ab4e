#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "formats/arrow_abi.h"
#include "formats/cell.h"

// Tables that come through Arrow's C data interface.
namespace cleave::data {

// A record batch: a struct array with a child for each column.
struct ArrowBatch {
  const ArrowSchema* schema = nullptr;
  const ArrowArray* array = nullptr;
  std::shared_ptr<const void> owner;  // releases both
};

class ArrowStream {
 public:
  virtual ~ArrowStream() = default;
  // Nothing at the end.
  virtual std::optional<ArrowBatch> next() = 0;
};

// The fields of a struct are columns of their own, such as "user.age". Within a list, each is a
// list.
Names arrow_columns(const ArrowSchema& schema);

// Some columns of a batch. Any number of threads can read at once.
class ArrowCells {
 public:
  // Throws if the batch lacks one. A struct that is named whole is a map.
  ArrowCells(ArrowBatch batch, const Names& columns);
  ArrowCells(const ArrowCells&) = delete;
  ArrowCells& operator=(const ArrowCells&) = delete;
  ~ArrowCells();

  [[nodiscard]] int64_t rows() const { return batch_.array->length; }
  // One column's, from the row `first` on.
  void read(size_t column, int64_t first, std::span<Cell> cells, Arena& arena) const;

  // If the column has a dictionary that is no longer than itself, those values and then a missing
  // one.
  [[nodiscard]] Cells dictionary(size_t column, Arena& arena) const;
  // Gives each row from `first` on what `table` has at the place of its value among those.
  void look_up(size_t column, int64_t first, std::span<const int64_t> table,
               std::span<int64_t> found) const;

  struct Array;

 private:
  ArrowBatch batch_;
  std::vector<Array> columns_;
};

}  // namespace cleave::data
