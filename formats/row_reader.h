#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "formats/arrow.h"
#include "formats/record_reader.h"

namespace cleave::data {

// The rows of any source in turn, with all their cells.
class RowReader {
 public:
  // The source must outlive the reader.
  RowReader(const Source& source, const ReadOptions& options, const Expected& expected);

  // The source's own, then its partitions, then any that later lines have brought. A source with no
  // text has none.
  [[nodiscard]] const Names& columns() const { return columns_; }
  [[nodiscard]] Names own_columns() const { return {columns_.begin(), columns_.begin() + own_}; }
  [[nodiscard]] std::string format() const { return layout_ ? layout_->format : "table"; }
  [[nodiscard]] Dialect dialect() const { return layout_ ? layout_->dialect : Dialect(); }
  [[nodiscard]] bool is_open() const { return layout_ && layout_->is_open(); }
  // Those that have been read or skipped.
  [[nodiscard]] int64_t rows() const { return rows_; }

  // The cells last until the next call. Throws BadLine with the file and the line, and can go on.
  bool next(std::span<const Cell>& cells);
  bool skip();

 private:
  void split();

  const Source& source_;
  Names columns_;
  int64_t own_ = 0;
  Cells partitions_;
  int64_t rows_ = 0;
  Row row_;

  std::optional<RecordReader> records_;
  std::shared_ptr<Layout> layout_;
  Record record_;

  std::unique_ptr<ArrowStream> batches_;
  std::optional<ArrowCells> batch_;
  int64_t place_in_batch_ = 0;
};

// Equal for two sources with the same columns and cells, however those are cut into batches.
uint64_t hash_of_cells(const Source& source);

}  // namespace cleave::data
