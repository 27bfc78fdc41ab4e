#include "framework/tables/table.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "framework/base/error.h"
#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/base/thread_pool.h"
#include "framework/tables/patch.h"
#include "framework/tables/striped_rows.h"

namespace cleave {
namespace {

using Column = RowLayout::Column;
using Ids = std::span<const int64_t>;

constexpr size_t kPiece = StripedRows::kPiece;
// Of a quota, until the last row has come. Choosing once for many keeps the same rows as for each.
constexpr double kTolerance = 0.25;

// Of up to kPiece ids, some of which may have found `no_row`.
void fill_in_initial_values(Ids ids, std::span<float* const> rows, const float* no_row,
                            const Column& column, float* out) {
  if (std::ranges::count(rows, no_row) == 0) return;
  // Which are missing cannot be predicted, so this does not branch on it.
  std::array<InitialValues::Row, kPiece> absent;  // NOLINT(*-member-init)
  size_t count = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    absent[count] = {ids[i], out + (i * column.width)};
    count += rows[i] == no_row ? 1 : 0;
  }
  column.initializer.fill_rows(std::span(absent).first(count), 0, column.width);
}

void scatter(const float* values, std::span<const uint32_t> places, size_t row_size, float* out) {
  vectorized([=] {
    with_width(static_cast<int64_t>(row_size), [=](auto width) {
      for (size_t i = 0; i < places.size(); ++i)
        copy_row(out + (places[i] * width), values + (i * width), width);
    });
  });
}

// Calls visit(first, piece, rows) on several threads.
void find_by_place(StripedRows& table, Ids ids, auto visit) {
  constexpr int64_t kLeastShare = 256;
  parallel_ranges(std::ssize(ids), kLeastShare, [&](int64_t first, int64_t end) {
    std::array<float*, kPiece> rows;  // NOLINT(*-member-init)
    for (; first < end; first += kPiece) {
      const Ids piece = ids.subspan(first, std::min<size_t>(kPiece, end - first));
      table.find(piece, rows.data());
      visit(first, piece, std::span(rows).first(piece.size()));
    }
  });
}

}  // namespace

Table::Table(std::span<const Var* const> columns, uint64_t seed, const TableStorage& storage)
    : rows_(std::make_shared<StripedRows>(
          RowLayout(columns, seed, storage.spill != nullptr || storage.erases, storage.in_bytes),
          storage)) {}

Table::Table(std::shared_ptr<StripedRows> rows) : rows_(std::move(rows)) {}

Table::Table(Table&&) noexcept = default;
Table& Table::operator=(Table&&) noexcept = default;
Table::~Table() = default;

const RowLayout& Table::layout() const { return rows_->layout(); }

int64_t Table::width(int column) const {
  return static_cast<int64_t>(layout().columns.at(column).width);
}

int64_t Table::offset(int column) const {
  return static_cast<int64_t>(layout().columns.at(column).offset);
}

int64_t Table::rows_held() const {
  size_t rows = 0;
  for (const Stripe& stripe : rows_->stripes) rows += stripe.size();
  return static_cast<int64_t>(rows);
}

int64_t Table::rows_on_disk() const {
  size_t rows = 0;
  for (const Stripe& stripe : rows_->stripes) rows += stripe.rows_on_disk();
  return static_cast<int64_t>(rows);
}

int64_t Table::size() const {
  if (!layout().expire_after) return rows_held();
  int64_t live = 0;
  rows_->check_is_whole();
  for (const Stripe& stripe : rows_->stripes) stripe.for_each_row([&](const float*) { ++live; });
  return live;
}

int64_t Table::bytes() const { return rows_->bytes(); }

int64_t Table::bytes_for(int64_t rows) const {
  if (rows_->storage.spill != nullptr) return 0;
  return rows_->bytes_for(layout().max_rows ? std::min(rows, *layout().max_rows - rows_held())
                                            : rows);
}

int64_t Table::count_missing(Ids ids) const {
  std::atomic<int64_t> missing = 0;
  find_by_place(*rows_, ids, [&](size_t, Ids, auto rows) {
    missing += std::ranges::count(rows, rows_->no_row());
  });
  return missing;
}

bool Table::needs_fetch(Ids ids) const {
  return rows_->storage.spill != nullptr && rows_->want(ids) > 0;
}

bool Table::spills() const { return rows_->storage.spill != nullptr; }

void Table::fetch(Ids ids) { rows_->fetch(ids); }

void Table::read(Ids ids, int column, Missing missing, std::span<float> out) const {
  if (reader_) return reader_(ids, missing, out);
  const Column& from = layout().columns.at(column);
  if (out.size() < ids.size() * from.width) fail("there is no room for {} rows", ids.size());
  std::unique_lock<std::mutex> turn;
  if (Spill* spill = rows_->storage.spill) turn = std::unique_lock(spill->mutex());
  rows_->fetch(ids);
  if (rows_->is_awaited) const std::scoped_lock make_way(rows_->mutex);
  const std::shared_lock reading(rows_->readers);
  find_by_place(*rows_, ids, [&](size_t first, Ids piece, std::span<float*> rows) {
    if (patch_) patch_->redirect(piece, rows);
    float* to = &out[first * from.width];
    from.get(rows, to);
    if (missing == Missing::kInitialValue)
      fill_in_initial_values(piece, rows, rows_->no_row(), from, to);
  });
}

void Table::read_for_update(Ids ids, int column, std::span<float> out) {
  const Column& from = layout().columns.at(column);
  if (out.size() < ids.size() * from.width) fail("there is no room for {} rows", ids.size());
  // Threads that wrote narrow rows to their places would take each cache line from one another.
  const bool is_narrow = from.width < kLineFloats;
  rows_->read(ids, [&](StripedRows::Part& part, size_t first, size_t count) {
    const bool is_alone = rows_->parts().size() == 1;
    const size_t start = is_narrow ? first * from.width : 0;
    if (!is_alone) part.spare.resize(std::max(part.spare.size(), start + (count * from.width)));
    float* to = is_alone ? &out[first * from.width] : &part.spare[start];
    const auto rows = std::span(part.rows).subspan(first, count);
    from.get(rows, to);
    fill_in_initial_values(Ids(part.ids).subspan(first, count), rows, rows_->no_row(), from, to);
    if (!is_alone && !is_narrow)
      scatter(to, std::span(part.places).subspan(first, count), from.width, out.data());
  });
  if (!is_narrow || rows_->parts().size() == 1) return;
  for (const auto& part : rows_->parts())
    scatter(part.spare.data(), part.places, from.width, out.data());
}

void Table::write(Ids ids, int column, std::span<const float> values) {
  StripedRows& table = *rows_;
  const std::scoped_lock lock(table.mutex);
  check_range(layout().name, layout().columns.at(column).dtype, values);
  if (table.storage.spill != nullptr) table.storage.spill->check();
  std::vector<int64_t> kept(ids.begin(), layout().max_rows ? ids.end() : ids.begin());
  std::ranges::sort(kept);
  // A few at a time, so that the table stays within its limits.
  for (size_t first = 0; first < ids.size(); first += 16 * kPiece) {
    const Ids some = ids.subspan(first, std::min(ids.size() - first, 16 * kPiece));
    table.fetch(some);
    table.change(some, [&](StripedRows::Part& part) {
      table.add_missing(part,
                        [&](Stripe& stripe, auto& added) { stripe.create(added, part.rows, 0); });
      for (size_t i = 0; i < part.rows.size(); ++i) {
        set(part.rows[i], column, &values[(first + part.places[i]) * width(column)]);
        if (layout().has_stamps) layout().stamp(part.rows[i]).updated = table.shared.step;
      }
    });
    table.trim(first + some.size() == ids.size() ? 0 : kTolerance, kept);
  }
}

void Table::update(Ids ids, absl::FunctionRef<void(const Part& part)> change) {
  StripedRows& table = *rows_;
  const std::scoped_lock lock(table.mutex);
  const RowLayout& own = layout();
  table.fetch(ids);
  table.change(ids, [&](StripedRows::Part& part) {
    for (const float* row : std::span(part.rows).first(own.has_stamps ? part.rows.size() : 0)) {
      if (row != table.no_row()) own.stamp(row).note_update(table.shared.step + 1);
    }
    table.add_missing(part, [&](Stripe& stripe, auto& added) {
      // Looking at four rows for each that is added keeps expired ones under a third of the rest.
      if (own.expire_after) stripe.sweep((4 * added.size()) + (ids.size() / table.stripes.size()));
      stripe.admit(added, part.rows);
    });
    if (own.admit_after > 1 || own.max_rows) {
      part.spare.assign(std::ranges::count(part.rows, table.no_row()) * own.value_floats, 0.0F);
      for (float* spare = part.spare.data(); float*& row : part.rows) {
        if (row == table.no_row()) row = std::exchange(spare, spare + own.value_floats);
      }
    }
    change({part.places, part.ids, part.rows});
  });
  ++table.shared.step;
}

void Table::clear() { rows_ = std::make_shared<StripedRows>(layout(), rows_->storage); }

void Table::get(std::span<const float* const> rows, int column, float* out) const {
  layout().columns.at(column).get(rows, out);
}

void Table::set(float* row, int column, const float* values) const {
  layout().set(row, column, values);
}

Table Table::patched(std::unique_ptr<Patch> patch) const {
  Table next(rows_);
  next.patch_ = std::move(patch);
  return next;
}

void Table::absorb_patch() {
  if (!patch_) return;
  const auto alone = [&](absl::FunctionRef<void()> change) {
    const std::scoped_lock lock(rows_->mutex);
    rows_->is_awaited = true;
    const std::scoped_lock no_readers(rows_->readers);
    rows_->is_awaited = false;
    change();
  };
  patch_->apply(alone);
  std::unique_ptr<Patch> absorbed;
  alone([&] { absorbed = std::move(patch_); });
}

void Table::reserve(int64_t rows) {
  if (rows_->storage.spill != nullptr) return;
  rows = std::min(rows, layout().max_rows.value_or(rows));
  for (Stripe& stripe : rows_->stripes) stripe.reserve(rows / rows_->stripes.size());
}

void Table::restore(Ids ids, Ids ages, Ids uses, absl::FunctionRef<void(const Part& part)> fill) {
  StripedRows& table = *rows_;
  const std::scoped_lock lock(table.mutex);
  if (Spill* spill = table.storage.spill) {
    spill->make_room(table.bytes_for(std::ssize(ids)));
    spill->check();
  }
  table.change(ids, [&](StripedRows::Part& part) {
    table.add_missing(part,
                      [&](Stripe& stripe, auto& added) { stripe.create(added, part.rows, 1); });
    for (size_t i = 0; layout().has_stamps && i < part.rows.size(); ++i) {
      Stamp& stamp = layout().stamp(part.rows[i]);
      const size_t place = part.places[i];
      if (!ages.empty())
        stamp.updated = table.shared.step - std::clamp<int64_t>(ages[place], 0, kMostSteps + 1);
      if (!uses.empty())
        stamp.uses = std::clamp<int64_t>(uses[place], 1, Stamp::kMostUses) & Stamp::kMostUses;
    }
    fill({part.places, part.ids, part.rows});
  });
  table.trim(kTolerance);
}

void Table::end_restore() { rows_->trim(0); }

const Admission& Table::admission() const { return rows_->shared.admission; }

void Table::restore_admission(Ids ids, Ids steps) {
  if (layout().admit_after == 1) return;
  for (size_t i = 0; i < ids.size(); ++i) {
    rows_->shared.admission.forget(ids[i]);
    if (steps[i] > 0) rows_->shared.admission.add(ids[i], std::min(steps[i], kMostSteps));
  }
}

}  // namespace cleave
