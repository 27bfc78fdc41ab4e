#include "framework/tables/table.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <optional>
#include <type_traits>

#include "framework/base/error.h"
#include "framework/base/rows.h"
#include "framework/base/thread_pool.h"
#include "framework/tables/admission.h"
#include "framework/tables/initializer.h"
#include "framework/tables/pages.h"
#include "framework/tables/row_index.h"

namespace cleave {
namespace {

using Row = RowIndex::Row;

// Ids are looked up this many at a time, so that their buckets are still in cache when used again.
constexpr size_t kPiece = 512;
constexpr int64_t kLeastShare = 256;  // rows that repay a thread's part
constexpr size_t kLineFloats = 16;

constexpr int64_t kNever = -1;
constexpr int64_t kFree = std::numeric_limits<int64_t>::min();  // as the step of a row's update

struct Limits {
  int64_t admit_after;
  int64_t expire_after;
};

Limits limits_of(const Var& table) {
  return {table.attrs.get_or<int64_t>("admit_after", 1),
          table.attrs.get_or("expire_after", kNever)};
}

struct Column {
  size_t offset;
  size_t width;
  InitialValues initializer;
};

struct Reading {
  std::vector<int64_t> ids;
  std::vector<Row> rows;

  void clear() {
    ids.clear();
    rows.clear();
  }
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

// A call to memcpy would cost more than a narrow row's copy, and copy_row is slower on wide rows.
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
  Rows(std::vector<Column> all, Limits limits)
      : columns(std::move(all)),
        limits(limits),
        row_floats(columns.back().offset + columns.back().width),
        values(row_floats) {
    values.reserve(1);
  }

  [[nodiscard]] bool expires() const { return limits.expire_after != kNever; }
  [[nodiscard]] size_t row_bytes() const {
    return (row_floats * sizeof(float)) + (sizeof(int64_t) * (expires() ? 2 : 1));
  }
  [[nodiscard]] bool is_live(Row row) const {
    return !expires() || *updated[row] >= step - limits.expire_after;
  }

  void find(std::span<const int64_t> piece, std::span<Row> found) const {
    index.find(piece, found);
    if (!expires()) return;
    for (const Row row : found.first(piece.size())) {
      if (row != RowIndex::kNone) __builtin_prefetch(updated[row]);
    }
    for (Row& row : found.first(piece.size())) {
      if (row != RowIndex::kNone && !is_live(row)) row = RowIndex::kNone;
    }
  }

  // Calls `visit` with each id's position and row, which is kNone if it had none at the start.
  template <typename Visit>
  void find_all(std::span<const int64_t> all, Visit visit) const {
    std::array<Row, kPiece> found;  // NOLINT(*-member-init): find() fills it.
    for (size_t first = 0; first < all.size(); first += kPiece) {
      const auto piece = all.subspan(first, std::min(kPiece, all.size() - first));
      find(piece, found);
      for (size_t i = 0; i < piece.size(); ++i) visit(first + i, found[i]);
    }
  }

  // The same for a change, with no search if these are the ids of read_for_update.
  template <typename Visit>
  void recall_all(std::span<const int64_t> all, Visit visit) {
    if (std::equal(all.begin(), all.end(), last_read.ids.begin(), last_read.ids.end())) {
      for (size_t i = 0; i < all.size(); ++i) visit(i, last_read.rows[i]);
    } else {
      find_all(all, visit);
    }
    last_read.clear();
  }

  // For an id that find_all gave no row. It may have an expired one, or be a repeat.
  // The row has no values until initialize().
  Row create(int64_t id) {
    Row row = index.find(id);
    if (row == RowIndex::kNone) {
      row = allocate();
      index.insert(id, row);
      *ids[row] = id;
    } else if (is_live(row)) {
      return row;
    }
    created.push_back({id, values[row]});
    admission.forget(id);
    return row;
  }

  // The same for an id that is in no entry of the index, and comes once. It gets its entry in
  // initialize().
  Row create_new(int64_t id) {
    const Row row = unlisted_rows.emplace_back(allocate());
    *ids[row] = unlisted_ids.emplace_back(id);
    created.push_back({id, values[row]});
    return row;
  }

  // One thread adds to the index while the others draw values.
  void initialize(size_t first_column = 0) {
    const int64_t count = std::ssize(created);
    const auto work = [&](int64_t task, int /*slot*/) {
      if (task == 0) return index.insert(unlisted_ids, unlisted_rows);
      const int64_t first = (task - 1) * kLeastShare;
      const auto some = std::span(created).subspan(first, std::min(kLeastShare, count - first));
      for (const Column& column : std::span(columns).subspan(first_column)) {
        column.initializer.fill_rows(some, column.offset, column.width);
      }
    };
    std::optional<ThreadPool::Use> alone;
    if (count < kLeastShare) alone.emplace(nullptr);
    parallel_for(1 + ceil_div(count, kLeastShare), work);
    created.clear();
    unlisted_ids.clear();
    unlisted_rows.clear();
  }

  float* touch(Row row, int64_t when) const {
    if (expires()) *updated[row] = when;
    return values[row];
  }

  // Counts the ids that have no row in order of id, because the order in which they came depends on
  // the number of trainers.
  void admit(std::span<float*> rows) {
    std::ranges::sort(waiting);
    discarded.assign(row_floats, 0.0F);
    for (const auto& [id, position] : waiting) {
      const bool admitted = admission.add(id, 1) >= limits.admit_after;
      rows[position] = admitted ? touch(create(id), step + 1) : discarded.data();
    }
    waiting.clear();
  }

  // Looks at the next `count` rows, and takes back those that have expired.
  void sweep(size_t count) {
    for (count = std::min<size_t>(count, last); count > 0; --count) {
      swept = swept >= last ? 1 : swept + 1;
      if (*updated[swept] == kFree || is_live(swept)) continue;
      index.erase(*ids[swept]);
      *updated[swept] = kFree;
      *ids[swept] = std::exchange(first_free, swept);
    }
  }

  template <typename Visit>
  void for_each_live(Visit visit) const {
    for (size_t row = 1; row <= last; ++row) {
      if (is_live(row)) visit(row);
    }
  }

  // `noted`, unless it is null, gets each id's row.
  void read(std::span<const int64_t> all, const Column& column, Missing missing,
            std::span<float> out, Row* noted) const {
    if (out.size() < all.size() * column.width) fail("there is no room for {} rows", all.size());
    parallel_ranges(std::ssize(all), kLeastShare, [&](int64_t first, int64_t end) {
      std::array<Row, kPiece> found;  // NOLINT(*-member-init): find() fills it.
      for (; first < end; first += kPiece) {
        const auto piece = all.subspan(first, std::min<size_t>(kPiece, end - first));
        read_piece(piece, column, missing, &out[first * column.width],
                   {noted == nullptr ? found.data() : noted + first, piece.size()});
      }
    });
  }

  std::vector<Column> columns;
  Limits limits;
  size_t row_floats;
  RowIndex index;
  Row last = RowIndex::kNone;
  // Ids are kept apart, so that rows of a multiple of 16 floats fill whole cache lines.
  ChunkedArray<float> values;  // those of kNone stay zero
  ChunkedArray<int64_t> ids;   // a free row holds the number of the next free one

  Reading last_read;  // of read_for_update, until the table changes

  int64_t step = 0;
  ChunkedArray<int64_t> updated;  // each row's last step, if rows expire
  Row swept = RowIndex::kNone;
  Row first_free = RowIndex::kNone;

  Admission admission;
  std::vector<std::pair<int64_t, size_t>> waiting;  // this step's ids with no row, and their places
  std::vector<float> discarded;
  std::vector<InitialValues::Row> created;
  std::vector<int64_t> unlisted_ids;
  std::vector<Row> unlisted_rows;

 private:
  void read_piece(std::span<const int64_t> piece, const Column& column, Missing missing, float* to,
                  std::span<Row> rows) const {
    find(piece, rows);
    if (column.width == 1) {
      copy_rows(rows, column.offset, std::integral_constant<size_t, 1>(), to);
    } else {
      copy_rows(rows, column.offset, column.width, to);
    }
    if (missing == Missing::kZeros) return;
    // Which are missing cannot be predicted, so this does not branch on it.
    std::array<InitialValues::Row, kPiece> absent;  // NOLINT(*-member-init)
    size_t count = 0;
    for (size_t i = 0; i < piece.size(); ++i) {
      absent[count] = {piece[i], to + (i * column.width)};
      count += static_cast<size_t>(rows[i] == RowIndex::kNone);
    }
    column.initializer.fill_rows(std::span(absent).first(count), 0, column.width);
  }

  void copy_rows(std::span<const Row> rows, size_t offset, auto width, float* out) const {
    // A group's misses overlap, and its rows are still in the first cache when they are copied.
    const size_t group = std::max<size_t>(kPiece / (1 + (width / 4)), 1);
    std::array<const float*, kPiece> starts;  // NOLINT(*-member-init)
    for (size_t first = 0; first < rows.size(); first += group) {
      const size_t count = std::min(group, rows.size() - first);
      for (size_t i = 0; i < count; ++i) {
        const float* start = starts[i] = values[rows[first + i]] + offset;
        for (size_t at = 0; at < width; at += kLineFloats) __builtin_prefetch(start + at);
        if (width > 1) __builtin_prefetch(start + width - 1);
      }
      for (size_t i = 0; i < count; ++i) copy_floats(starts[i], width, out + ((first + i) * width));
    }
  }

  Row allocate() {
    if (first_free != RowIndex::kNone) return std::exchange(first_free, *ids[first_free]);
    if (last == std::numeric_limits<Row>::max()) {
      fail("one pserver can hold at most {} rows of a table", last);
    }
    const size_t records = size_t{last} + 2;
    values.reserve(records);
    ids.reserve(records);
    if (expires()) updated.reserve(records);
    return ++last;
  }
};

Table::Table(std::span<const Var* const> columns, uint64_t seed)
    : rows_(std::make_unique<Rows>(lay_out(columns, seed), limits_of(*columns[0]))) {}

Table::Table(Table&&) noexcept = default;
Table& Table::operator=(Table&&) noexcept = default;
Table::~Table() = default;

int64_t Table::width(int column) const {
  return static_cast<int64_t>(rows_->columns.at(column).width);
}

int64_t Table::offset(int column) const {
  return static_cast<int64_t>(rows_->columns.at(column).offset);
}

int64_t Table::rows_in_memory() const { return static_cast<int64_t>(rows_->index.size()); }

int64_t Table::size() const {
  if (!expires()) return rows_in_memory();
  int64_t live = 0;
  rows_->for_each_live([&](Row) { ++live; });
  return live;
}

int64_t Table::bytes() const {
  return static_cast<int64_t>((rows_->last * rows_->row_bytes()) + rows_->index.bytes() +
                              rows_->admission.bytes());
}

int64_t Table::bytes_for(int64_t rows) const {
  constexpr size_t kIndexBytes = 20;  // for each row, when the index is about to grow
  return rows * static_cast<int64_t>(rows_->row_bytes() + kIndexBytes);
}

int64_t Table::count_missing(std::span<const int64_t> ids) const {
  int64_t missing = 0;
  rows_->find_all(ids, [&](size_t, Row row) { missing += row == RowIndex::kNone ? 1 : 0; });
  return missing;
}

void Table::read(std::span<const int64_t> ids, int column, Missing missing,
                 std::span<float> out) const {
  rows_->read(ids, rows_->columns.at(column), missing, out, nullptr);
}

void Table::read_for_update(std::span<const int64_t> ids, int column, std::span<float> out) {
  Rows& table = *rows_;
  table.last_read.clear();
  table.last_read.rows.resize(ids.size());
  table.read(ids, table.columns.at(column), Missing::kInitialValue, out,
             table.last_read.rows.data());
  table.last_read.ids.assign(ids.begin(), ids.end());
}

void Table::find_or_create(std::span<const int64_t> ids, std::span<float*> rows) {
  rows_->recall_all(ids, [&](size_t i, Row row) {
    rows[i] = rows_->touch(row == RowIndex::kNone ? rows_->create(ids[i]) : row, rows_->step);
  });
  rows_->initialize();
}

void Table::find_for_update(std::span<const int64_t> ids, std::span<float*> rows) {
  Rows& table = *rows_;
  // Looking at four rows for each that a step can add keeps expired ones under a third of the rest.
  if (expires()) table.sweep(4 * ids.size());
  table.recall_all(ids, [&](size_t i, Row row) {
    if (row == RowIndex::kNone) {
      if (table.limits.admit_after > 1) return void(table.waiting.emplace_back(ids[i], i));
      row = table.expires() ? table.create(ids[i]) : table.create_new(ids[i]);
    }
    rows[i] = table.touch(row, table.step + 1);
  });
  if (!table.waiting.empty()) table.admit(rows);
  table.initialize();
  ++table.step;
}

void Table::for_each(const std::function<void(int64_t id, const float* row)>& visit) const {
  rows_->for_each_live([&](Row row) { visit(*rows_->ids[row], rows_->values[row]); });
}

void Table::clear() { rows_ = std::make_unique<Rows>(rows_->columns, rows_->limits); }

bool Table::expires() const { return rows_->expires(); }

void Table::for_each_age(const std::function<void(int64_t age)>& visit) const {
  rows_->for_each_live([&](Row row) { visit(expires() ? rows_->step - *rows_->updated[row] : 0); });
}

void Table::reserve(int64_t rows) { rows_->index.reserve(rows); }

void Table::restore(std::span<const int64_t> ids, std::span<const int64_t> ages,
                    std::span<float*> rows) {
  rows_->recall_all(ids, [&](size_t i, Row row) {
    const int64_t age = ages.empty() ? 0 : std::clamp<int64_t>(ages[i], 0, kMostSteps + 1);
    rows[i] = rows_->touch(row == RowIndex::kNone ? rows_->create(ids[i]) : row, rows_->step - age);
  });
  rows_->initialize(1);
}

const Admission& Table::admission() const { return rows_->admission; }

void Table::restore_admission(std::span<const int64_t> ids, std::span<const int64_t> steps) {
  if (rows_->limits.admit_after == 1) return;
  for (size_t i = 0; i < ids.size(); ++i) {
    rows_->admission.forget(ids[i]);
    rows_->admission.add(ids[i], std::clamp<int64_t>(steps[i], 0, kMostSteps));
  }
}

}  // namespace cleave
