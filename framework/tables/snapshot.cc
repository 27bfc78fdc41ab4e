#include "framework/tables/snapshot.h"

#include <algorithm>
#include <mutex>

#include "framework/base/thread_pool.h"
#include "framework/tables/striped_rows.h"

namespace cleave {

// It holds the table's mutex for one short piece at a time.
class TableSnapshot::Reader {
 public:
  Reader(StripedRows& table, int64_t step, absl::FunctionRef<void(const RowBatch&)> visit)
      : table_(&table), layout_(&table.layout()), step_(step), visit_(visit) {}

  void read_in_place(const Stripe& stripe) {
    stripe.for_each_row([&](const float* row) {
      rows_.add(layout_->stamp(row).id, row, layout_->floats);
      if (rows_.ids.size() == at_once_) pass_on(rows_);
    });
    pass_on(rows_);
  }

  // In the order of their numbers, which is that of memory.
  void read_all(Stripe& stripe, size_t last) {
    // Without stamps only the index has the ids. A few passes over it need little memory.
    const size_t most = std::max<size_t>((last / 4) + 1, size_t{1} << 18U);
    Ints ids;
    for (size_t first = 1; first <= last; first += most) {
      ids.resize(std::min(most, last + 1 - first));
      const auto pieces = layout_->has_stamps ? 0 : static_cast<uint32_t>((last >> 15U) + 1);
      for (uint32_t piece = 0; piece < pieces; ++piece) {
        const std::scoped_lock lock(table_->mutex);
        stripe.index().invert(first, ids, piece, pieces);
      }
      read(stripe, ids.size(),
           [&](size_t i) { return RowSet::Entry{ids[i], static_cast<RowSet::Row>(first + i)}; });
    }
  }

  void read_listed(Stripe& stripe) {
    const auto& listed = stripe.frozen->unread.listed();
    read(stripe, listed.size(), [&](size_t i) { return listed[i]; });
  }

 private:
  void read(Stripe& stripe, size_t count, auto entry_at) {
    constexpr size_t kAhead = 16;
    for (size_t first = 0; first < count; first += at_once_) {
      std::vector<CopiedRows> copies;
      std::unique_lock lock(table_->mutex);
      for (size_t i = first; i < std::min(first + at_once_, count); ++i) {
        const float* soon = stripe.start_of(entry_at(std::min(i + kAhead, count - 1)).row);
        for (size_t at = 0; at < layout_->floats; at += kLineFloats) __builtin_prefetch(soon + at);
        const RowSet::Entry entry = entry_at(i);
        stripe.copy_if_unread(entry.id, entry.row, rows_);
      }
      // Those of all stripes, so that they never pile up.
      for (Stripe& each : table_->stripes) {
        if (!each.frozen->copies.ids.empty())
          copies.push_back(std::exchange(each.frozen->copies, {}));
      }
      lock.unlock();
      pass_on(rows_);
      for (CopiedRows& some : copies) pass_on(some);
    }
  }

  void pass_on(CopiedRows& rows) {
    if (rows.ids.empty()) return;
    starts_.resize(rows.ids.size());
    batch_.ages.clear();
    batch_.uses.clear();
    for (size_t i = 0; i < starts_.size(); ++i) {
      starts_[i] = &rows.floats[i * layout_->floats];
      if (layout_->can_drop()) batch_.ages.push_back(step_ - layout_->stamp(starts_[i]).updated);
      if (layout_->max_rows) batch_.uses.push_back(layout_->stamp(starts_[i]).uses);
    }
    batch_.columns.resize(layout_->columns.size());
    for (size_t i = 0; i < batch_.columns.size(); ++i) {
      batch_.columns[i].resize(starts_.size() * layout_->columns[i].width);
      layout_->columns[i].get(starts_, batch_.columns[i].data());
    }
    batch_.ids.swap(rows.ids);
    visit_(batch_);
    rows.ids.clear();
    rows.floats.clear();
  }

  StripedRows* table_;
  const RowLayout* layout_;
  int64_t step_;
  absl::FunctionRef<void(const RowBatch&)> visit_;
  size_t at_once_ = std::max<size_t>((size_t{32} << 10U) / layout_->floats, 1);
  CopiedRows rows_;
  std::vector<const float*> starts_;
  RowBatch batch_;
};

TableSnapshot::TableSnapshot(Table& table, Kind kind)
    : table_(table.rows_), step_(table_->shared.step) {
  Admission& admission = table_->shared.admission;
  const auto add_waiting = [&](int64_t id, int64_t steps) {
    waiting_.first.push_back(id);
    waiting_.second.push_back(steps);
  };
  if (table_->storage.spill != nullptr) {
    admission.for_each(add_waiting);
    table_->check_is_whole();
    rows_ = table.size();
    return;
  }
  const std::scoped_lock lock(table_->mutex);
  std::vector<Stripe>& stripes = table_->stripes;
  if (table_->layout().expire_after) {
    parallel_for(std::ssize(stripes), [&](int64_t i, int /*slot*/) { stripes[i].sweep_all(); });
    table_->note_change();
  }
  const auto is_known = [](const Stripe& stripe) { return stripe.changes != nullptr; };
  if (kind == Kind::kDelta && std::ranges::all_of(stripes, is_known)) {
    delta_ = {.steps = step_ - table_->snapshot_step, .rows_after = table.rows_held()};
  }
  for (Stripe& stripe : stripes) {
    last_rows_.push_back(stripe.last());
    stripe.frozen = std::make_unique<FrozenRows>();
    stripe.frozen->unread =
        delta_ ? std::move(stripe.changes->changed) : RowSet::up_to(stripe.last());
    rows_ += static_cast<int64_t>(delta_ ? stripe.frozen->unread.size() : stripe.size());
    if (delta_) std::ranges::copy(stripe.changes->gone, std::back_inserter(delta_->gone));
    if (kind != Kind::kAside) stripe.changes = std::make_unique<RowChanges>();
  }
  if (kind == Kind::kAside) {
    admission.for_each(add_waiting);
  } else {
    admission.take_changes(!delta_, add_waiting);
    table_->snapshot_step = step_;
  }
}

TableSnapshot::~TableSnapshot() {
  const std::scoped_lock lock(table_->mutex);
  for (Stripe& stripe : table_->stripes) stripe.frozen.reset();
}

void TableSnapshot::read(absl::FunctionRef<void(const RowBatch&)> visit) {
  Reader reader(*table_, step_, visit);
  for (size_t i = 0; Stripe& stripe : table_->stripes) {
    if (table_->storage.spill != nullptr) {
      reader.read_in_place(stripe);
    } else {
      delta_ ? reader.read_listed(stripe) : reader.read_all(stripe, last_rows_[i++]);
    }
  }
}

void restore_columns(Table& table, std::span<const int64_t> ids, std::span<const int64_t> ages,
                     std::span<const int64_t> uses,
                     std::span<const std::span<const float>> columns) {
  table.restore(ids, ages, uses, [&](const Table::Part& part) {
    for (int column = 0; column < std::ssize(columns); ++column) {
      const int64_t width = table.width(column);
      for (size_t i = 0; !columns[column].empty() && i < part.rows.size(); ++i)
        table.set(part.rows[i], column, &columns[column][part.places[i] * width]);
    }
  });
}

}  // namespace cleave
