#pragma once

#include <cstdint>
#include <vector>

#include "engine/data/row_encoder.h"
#include "formats/arrow.h"

// Takes the cells of text and of tables through the encoder.
namespace cleave::data {

// The same samples, each of them packed or a fault.
Parcel pack_text(const Parcel& samples, const RowEncoder& encoder);

// One batch of a table. Any number of threads can pack its rows at once.
class TableBatch {
 public:
  // Its first row has that number in the table. The binding and the encoder must outlive it.
  TableBatch(ArrowBatch batch, int64_t number, const Binding& binding, const RowEncoder& encoder);

  [[nodiscard]] int64_t rows() const { return cells_.rows(); }
  [[nodiscard]] Parcel pack(int64_t first, int64_t count) const;

 private:
  class Rows;

  ArrowCells cells_;
  int64_t number_;
  const Binding& binding_;
  const RowEncoder& encoder_;
  // For each field whose column has a dictionary, the ids of its values.
  std::vector<std::vector<int64_t>> ids_;
};

}  // namespace cleave::data
