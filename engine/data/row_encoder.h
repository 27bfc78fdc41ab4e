#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "engine/data/packed_rows.h"
#include "engine/data/parcel.h"
#include "formats/cell.h"

namespace cleave::data {

// A few rows from any source, as typed columns.
class Chunk {
 public:
  virtual ~Chunk() = default;

  // Of a place in the binding. It lasts until the next call, and what it points to as the arena
  // does.
  virtual CellColumn column(int place, Arena& arena) = 0;
  // True if it knows that field's ids without reading its cells.
  virtual bool find_ids(size_t /*field*/, std::span<int64_t> /*ids*/) { return false; }

  std::vector<SampleTag> tags;  // of each row; their bindings are alike
};

// Turns cells into packed samples, a column at a time. Any number of threads can use it.
//
// A field is one column of one input, in the order of Binding::places.
class RowEncoder {
 public:
  // They must outlive it.
  explicit RowEncoder(const std::vector<Input>& inputs);

  // Adds a packed sample or a fault for each row.
  void encode(Chunk& chunk, Parcel& parcel) const;

  // Of a packed sample, without its lists.
  [[nodiscard]] size_t fixed_bytes() const { return fixed_bytes_; }
  // Whether its id is the hash of its whole cell, and so can be worked out once for each value.
  [[nodiscard]] bool is_plain_category(size_t field) const {
    return fields_[field].is_plain_category;
  }
  // None unless all of them are categories.
  [[nodiscard]] std::vector<int64_t> ids_of(size_t field, std::span<const Cell> values) const;

 private:
  struct Field {
    const Column* column = nullptr;
    size_t offset = 0;  // of its value, or of its input's size
    uint64_t seed = 0;
    Packing::Gaps gap = 0;
    bool is_integer = false;
    bool is_ragged = false;
    bool is_plain_category = false;
    std::vector<float> scaled_counts;  // of a number that is mostly a small count
    std::map<std::string, int, std::less<>> classes;
    bool is_zero_or_one = false;
  };
  class Work;

  double label_of(size_t field_number, const Cell& cell, const Binding& binding) const;

  std::vector<Field> fields_;
  size_t fixed_bytes_;
};

}  // namespace cleave::data
