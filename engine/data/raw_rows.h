#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "engine/data/row_encoder.h"
#include "formats/json_layout.h"

// Rows that a caller hands over, a few at a time. They pass through the encoder of datasets, but on
// the caller's thread, and with all that does not depend on the rows done once.
namespace cleave::data {

// How a schema's columns fill a program's inputs. Any number of threads can use it.
class RowFormat {
 public:
  RowFormat(Schema schema, const Program& program);
  RowFormat(const RowFormat&) = delete;
  RowFormat& operator=(const RowFormat&) = delete;

  [[nodiscard]] const Schema& schema() const { return schema_; }
  // Those that the inputs use, each once.
  [[nodiscard]] const std::vector<const Column*>& columns() const { return columns_; }
  // All rows of a table as one batch.
  [[nodiscard]] Feed batch_of(const Source& table) const;

 private:
  friend class RawRows;

  Schema schema_;
  std::vector<Input> inputs_;
  RowEncoder encoder_;
  Source source_{.name = "the rows"};
  std::shared_ptr<JsonLayout> layout_;  // of all the schema's columns
  Binding binding_;
  std::vector<const Column*> columns_;
  std::vector<int> places_;   // of `columns_` in the layout
  std::vector<int> numbers_;  // the reverse, for the places that are used
};

// Gathers one batch. A row is open until it is ended, and a cell that it is not given is missing.
class RawRows {
 public:
  // The format must outlive it.
  explicit RawRows(const RowFormat& format);

  // Holds what cells point to, if nothing else does until the batch is made.
  Arena& arena() { return open_.arena; }
  // Or -1 if the schema has no such column.
  int place_of(std::string_view column);
  void set(int place, const Cell& cell) {
    if (place >= 0) open_.cells[place] = cell;
  }
  void set(std::string_view column, const Cell& cell);
  // Sets the cells that a JSON object names, as a line of a file would.
  void set_json(const simdjson::dom::object& object);
  void set_json(std::string_view text);

  void reserve(int64_t rows) { cells_.reserve(rows * format_.places_.size()); }
  void end_row();
  // The open row's cells go to each row that has none of its own for their columns.
  void end_shared();

  [[nodiscard]] int64_t size() const { return size_; }
  // The bytes of text and the entries of lists that each row gets from the shared cells.
  [[nodiscard]] int64_t shared_size() const;
  // About how many entries the lists of all rows have, with those that are shared or given as text.
  [[nodiscard]] int64_t list_entries() const;
  // Throws BadLine, which names the row, from 1, and the column.
  Feed batch();

 private:
  class Piece;

  void take_open_row(Cells& cells);
  void fill_gaps();

  const RowFormat& format_;
  Row open_;
  int previous_ = -1;
  Cells cells_;  // of the format's columns, row by row
  Cells shared_;
  int64_t size_ = 0;
  std::string stranger_;  // tells of the first column that the schema does not know
};

}  // namespace cleave::data
