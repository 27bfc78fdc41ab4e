#include "formats/row_reader.h"

#include <bit>

#include "formats/column_names.h"
#include "framework/base/hash.h"
#include "framework/runtime/interrupt.h"

namespace cleave::data {
namespace {

uint64_t hash_with(uint64_t hash, std::span<const Cell> cells) {
  for (const Cell& cell : cells) {
    uint64_t own = 0;
    if (cell.has_entries()) {
      own = hash_with(1, cell.entries());
    } else if (cell.kind() == Cell::kText || cell.kind() == Cell::kBinary) {
      own = hash_bytes(cell.text());
    } else if (cell.kind() == Cell::kFloat || cell.kind() == Cell::kDouble) {
      own = std::bit_cast<uint64_t>(cell.real());
    } else if (cell.kind() != Cell::kMissing) {
      own = cell.integer() + (uint64_t{cell.nanoseconds()} << 34U);
    }
    hash = mix_bits(hash + own) + cell.kind();
  }
  return hash;
}

}  // namespace

RowReader::RowReader(const Source& source, const ReadOptions& options, const Expected& expected)
    : source_(source), columns_(source.table_columns) {
  if (!source.is_table()) layout_ = records_.emplace(source, options, expected).layout();
  if (layout_) columns_ = layout_->columns;
  own_ = std::ssize(columns_);
  const ColumnIndex index(columns_);
  for (const Partition& partition : source.partitions) {
    if (own_ == 0 || index.contains(partition.column)) continue;
    columns_.push_back(partition.column);
    partitions_.push_back(Cell::of_text(partition.value));
  }
}

bool RowReader::skip() {
  if (records_) {
    if (!records_->next(record_)) return false;
  } else {
    if (!batches_) batches_ = source_.open_table(source_.table_columns, {});
    for (++place_in_batch_; !batch_ || place_in_batch_ >= batch_->rows(); place_in_batch_ = 0) {
      std::optional<ArrowBatch> batch = batches_->next();
      if (!batch) return false;
      batch_.emplace(std::move(*batch), source_.table_columns);
    }
  }
  ++rows_;
  return true;
}

bool RowReader::next(std::span<const Cell>& cells) {
  if (!skip()) return false;
  if (batch_) {
    row_.clear();
    row_.cells.resize(own_);
    for (int64_t i = 0; i < own_; ++i)
      batch_->read(i, place_in_batch_, std::span(row_.cells).subspan(i, 1), row_.arena);
  } else {
    split();
  }
  row_.cells.insert(row_.cells.begin() + own_, partitions_.begin(), partitions_.end());
  cells = row_.cells;
  return true;
}

void RowReader::split() {
  try {
    check_text(record_.text);
    if (!record_.fault.empty()) reject("{}", record_.fault);
    layout_->split(record_.text, row_);
    if (!row_.new_columns.empty()) {
      const auto known = std::ssize(layout_->columns);
      layout_->add_columns(row_.new_columns);
      columns_.insert(columns_.end(), layout_->columns.begin() + known, layout_->columns.end());
      layout_->split(record_.text, row_);
    }
    row_.cells.resize(layout_->columns.size());
  } catch (const BadLine& error) {
    reject("{}: {}", place_in(source_, record_.line), error.what());
  }
}

uint64_t hash_of_cells(const Source& source) {
  RowReader reader(source, {}, {});
  uint64_t hash = 0;
  for (const std::string& name : reader.columns()) hash = hash_bytes(name, hash);
  InterruptPoll poll;
  for (std::span<const Cell> cells; reader.next(cells);) {
    hash = hash_with(hash, cells);
    if (reader.rows() % 1024 == 0) poll();
  }
  return hash;
}

}  // namespace cleave::data
