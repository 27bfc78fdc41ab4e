#include "framework/storage/table.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "framework/base/error.h"
#include "framework/storage/initializer.h"
#include "framework/storage/pages.h"
#include "framework/storage/row_index.h"

namespace cleave {
namespace {

using Row = RowIndex::Row;

// Ids are looked up this many at a time, so that their buckets are still in cache when used again.
constexpr size_t kPiece = 512;
constexpr size_t kLineFloats = 16;

struct Column {
  size_t offset;
  size_t width;
  InitialValues initializer;
};

std::vector<Column> lay_out(std::span<const Var* const> vars, uint64_t seed) {
  std::vector<Column> columns;
  size_t offset = 0;
  for (const Var* var : vars) {
    columns.push_back({offset, static_cast<size_t>(var->type.shape[1]), InitialValues(*var, seed)});
    offset += columns.back().width;
  }
  return columns;
}

// A call to memcpy would cost more than a narrow row's copy.
void copy_floats(const float* from, size_t count, float* to) {
  constexpr size_t kStep = 4;
  size_t i = 0;
  for (; i + kStep <= count; i += kStep) std::memcpy(to + i, from + i, kStep * sizeof(float));
  for (size_t rest = 1; rest < kStep; ++rest, ++i) {
    if (i < count) to[i] = from[i];
  }
}

}  // namespace

class Table::Rows {
 public:
  explicit Rows(std::vector<Column> all)
      : columns(std::move(all)),
        row_floats(columns.back().offset + columns.back().width),
        values(row_floats) {}

  Row create(int64_t id) {
    if (last == std::numeric_limits<Row>::max()) {
      fail("one pserver can hold at most {} rows of a table", last);
    }
    const Row row = last + 1;
    values.reserve(size_t{row} + 1);
    ids.reserve(size_t{row} + 1);
    index.insert(id, row);
    last = row;
    *ids[row] = id;
    for (const Column& column : columns) {
      column.initializer.fill_row(id, {values[row] + column.offset, column.width});
    }
    return row;
  }

  void read_piece(std::span<const int64_t> piece, const Column& column, Missing missing,
                  float* out) const {
    constexpr size_t kAhead = 16;
    std::array<Row, kPiece> found;  // NOLINT(*-member-init): find() fills it.
    index.find(piece, found);
    for (size_t next = 0; next < piece.size() + kAhead; ++next) {
      if (next < piece.size() && found[next] != RowIndex::kNone) {
        const float* start = values[found[next]] + column.offset;
        for (size_t i = 0; i < column.width; i += kLineFloats) __builtin_prefetch(start + i);
        __builtin_prefetch(start + column.width - 1);
      }
      if (next < kAhead) continue;
      const size_t i = next - kAhead;
      const std::span<float> to(out + (i * column.width), column.width);
      if (found[i] != RowIndex::kNone) {
        copy_floats(values[found[i]] + column.offset, column.width, to.data());
      } else if (missing == Missing::kZeros) {
        std::ranges::fill(to, 0.0F);
      } else {
        column.initializer.fill_row(piece[i], to);
      }
    }
  }

  std::vector<Column> columns;
  size_t row_floats;
  RowIndex index;
  Row last = RowIndex::kNone;
  // Ids are kept apart, so that rows of a multiple of 16 floats fill whole cache lines.
  ChunkedArray<float> values;
  ChunkedArray<int64_t> ids;
};

Table::Table(std::span<const Var* const> columns, uint64_t seed)
    : rows_(std::make_unique<Rows>(lay_out(columns, seed))) {}

Table::Table(Table&&) noexcept = default;
Table& Table::operator=(Table&&) noexcept = default;
Table::~Table() = default;

int64_t Table::width(int column) const {
  return static_cast<int64_t>(rows_->columns.at(column).width);
}

int64_t Table::offset(int column) const {
  return static_cast<int64_t>(rows_->columns.at(column).offset);
}

int64_t Table::size() const { return static_cast<int64_t>(rows_->index.size()); }

int64_t Table::bytes() const {
  const size_t per_row = (rows_->row_floats * sizeof(float)) + sizeof(int64_t);
  return static_cast<int64_t>((rows_->last * per_row) + rows_->index.bytes());
}

void Table::read(std::span<const int64_t> ids, int column, Missing missing,
                 std::span<float> out) const {
  const Column& wanted = rows_->columns.at(column);
  if (out.size() < ids.size() * wanted.width) fail("there is no room for {} rows", ids.size());
  for (size_t first = 0; first < ids.size(); first += kPiece) {
    rows_->read_piece(ids.subspan(first, std::min(kPiece, ids.size() - first)), wanted, missing,
                      &out[first * wanted.width]);
  }
}

void Table::find_or_create(std::span<const int64_t> ids, std::span<float*> rows) {
  std::array<Row, kPiece> found;  // NOLINT(*-member-init): find() fills it.
  for (size_t first = 0; first < ids.size(); first += kPiece) {
    const auto piece = ids.subspan(first, std::min(kPiece, ids.size() - first));
    rows_->index.find(piece, found);
    for (size_t i = 0; i < piece.size(); ++i) {
      Row row = found[i];
      if (row == RowIndex::kNone) row = rows_->index.find(piece[i]);  // it may be a repeat
      if (row == RowIndex::kNone) row = rows_->create(piece[i]);
      rows[first + i] = rows_->values[row];
    }
  }
}

void Table::find_for_update(std::span<const int64_t> ids, std::span<float*> rows) {
  find_or_create(ids, rows);
}

void Table::for_each(const std::function<void(int64_t id, const float* row)>& visit) const {
  for (size_t row = 1; row <= rows_->last; ++row) visit(*rows_->ids[row], rows_->values[row]);
}

void Table::clear() { rows_ = std::make_unique<Rows>(rows_->columns); }

}  // namespace cleave
