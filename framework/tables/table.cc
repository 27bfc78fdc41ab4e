#include "framework/tables/table.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>
#include <type_traits>

#include "framework/base/error.h"
#include "framework/base/simd.h"
#include "framework/base/thread_pool.h"
#include "framework/tables/sharding.h"
#include "framework/tables/spill.h"
#include "framework/tables/stripe.h"

namespace cleave {
namespace {

using Column = RowLayout::Column;
using Ids = std::span<const int64_t>;

// Ids are looked up this many at a time, so that their rows are still in cache when used.
constexpr size_t kPiece = RowIndex::kMostAtOnce;
constexpr int64_t kLeastShare = 256;  // rows that repay a thread's part
constexpr size_t kLineFloats = 16;

// A call to memcpy would cost more than a narrow row's copy, and copy_row is slower on wide rows.
void copy_floats(const float* from, size_t count, float* to) {
  constexpr size_t kStep = 4;
  size_t i = 0;
  for (; i + kStep <= count; i += kStep) std::memcpy(to + i, from + i, kStep * sizeof(float));
  for (size_t rest = 1; rest < kStep; ++rest, ++i) {
    if (i < count) to[i] = from[i];
  }
}

void copy_column(std::span<const float* const> rows, const Column& column, auto width, float* out) {
  const bool is_packed = column.dtype != RowDtype::kFloat32;
  const size_t stored = is_packed ? (width + 1) / 2 : width;
  // A group's misses overlap, and its rows are still in the first cache when they are copied.
  const size_t most = std::max<size_t>(kPiece / (1 + (width / 4)), 1);
  for (size_t first = 0; first < rows.size(); first += most) {
    const auto group = rows.subspan(first, std::min(most, rows.size() - first));
    for (const float* row : group) {
      for (size_t at = 0; at < stored; at += kLineFloats)
        __builtin_prefetch(row + column.offset + at);
      if (width > 1) __builtin_prefetch(row + column.offset + stored - 1);
    }
    float* to = out + (first * width);
    if (is_packed) {
      unpack_rows(column.dtype, group, width, to);
      continue;
    }
    for (const float* row : group)
      copy_floats(row + column.offset, width, std::exchange(to, to + width));
  }
}

// Calls visit(first, piece) on several threads.
void for_each_piece_of(Ids ids, auto visit) {
  parallel_ranges(std::ssize(ids), kLeastShare, [&](int64_t first, int64_t end) {
    for (; first < end; first += kPiece) {
      visit(first, ids.subspan(first, std::min<size_t>(kPiece, end - first)));
    }
  });
}

// A table that spills moves the rows of one stripe at a time, which must not take long. Huge pages
// would waste much of a small stripe.
std::pair<uint32_t, PageSize> stripes_for(const TableStorage& storage) {
  constexpr uint64_t kMost = 256;
  const uint64_t for_threads = std::min<uint64_t>(std::bit_ceil<uint32_t>(storage.threads), kMost);
  if (storage.spill == nullptr) return {for_threads, PageSize::kHuge};
  const uint64_t large = static_cast<uint64_t>(storage.spill->limit()) >> 24U;
  return {std::clamp(std::bit_floor(large), std::max<uint64_t>(for_threads, 16), kMost),
          large >= 2 * kMost ? PageSize::kHuge : PageSize::kSmall};
}

}  // namespace

class Table::Rows final : public Spill::Member {
 public:
  Rows(RowLayout row_layout, const TableStorage& storage)
      : storage(storage),
        shared{.layout = std::move(row_layout),
               .stripes = stripes_for(storage).first,
               .pages = stripes_for(storage).second,
               .disk = storage.spill == nullptr ? nullptr : &storage.spill->disk()},
        zeros_(shared.layout.floats) {
    shared.stripes = std::min(shared.stripes, shared.layout.shards);
    stripes.reserve(shared.stripes);
    while (stripes.size() < shared.stripes)
      indexes_.push_back(&stripes.emplace_back(shared).index());
    newcomers_.resize(stripes.size());
    if (storage.spill != nullptr) storage.spill->add(*this);
    note_change();
  }
  Rows(const Rows&) = delete;
  Rows& operator=(const Rows&) = delete;
  ~Rows() override {
    if (storage.spill != nullptr) storage.spill->remove(*this);
  }

  [[nodiscard]] int64_t bytes() const override { return bytes_; }
  [[nodiscard]] bool has_rows_in_memory() const override {
    return std::ranges::any_of(stripes, [](const Stripe& one) { return one.index().size() > 0; });
  }
  bool shed() override {
    stripes[next_to_shed_].shed();
    note_change();
    next_to_shed_ = (next_to_shed_ + 1) % stripes.size();
    return next_to_shed_ == 0;
  }

  [[nodiscard]] const RowLayout& layout() const { return shared.layout; }
  [[nodiscard]] int64_t bytes_for(int64_t rows) const {
    constexpr size_t kIndexBytes = 20;  // for each row, when the index is about to grow
    return rows * static_cast<int64_t>((layout().floats * sizeof(float)) + kIndexBytes);
  }
  [[nodiscard]] bool is_row(const float* start) const { return start != zeros_.data(); }

  void note_change() {
    last_read_ids.clear();
    last_read_rows.clear();
    size_t bytes = shared.admission.bytes();
    for (const Stripe& stripe : stripes) bytes += stripe.bytes();
    bytes_ = static_cast<int64_t>(bytes);
  }

  // Gives each id's entry in the index, live or not, or else a row of zeros.
  void find_entries(Ids piece, float** starts) {
    std::array<RowIndex::Row, kPiece> rows;  // NOLINT(*-member-init)
    float* const none = zeros_.data();
    if (stripes.size() == 1) {
      stripes[0].index().find(piece, rows);
      for (size_t i = 0; i < piece.size(); ++i) {
        float* const start = stripes[0].start_of(rows[i]);
        starts[i] = rows[i] == RowIndex::kNone ? none : start;
      }
      return;
    }
    std::array<uint8_t, kPiece> which;  // NOLINT(*-member-init)
    low_bytes_of_shards(piece, layout().shards, shared.stripes - 1, which.data());
    RowIndex::find_each(indexes_, which.data(), piece, rows.data());
    for (size_t i = 0; i < piece.size(); ++i) {
      float* const start = stripes[which[i]].start_of(rows[i]);
      starts[i] = rows[i] == RowIndex::kNone ? none : start;
    }
  }

  // The same for live rows only.
  void find(Ids piece, float** starts) {
    find_entries(piece, starts);
    if (!layout().has_stamps) return;
    const std::span found(starts, piece.size());
    for (const float* start : found) __builtin_prefetch(&layout().stamp(start));
    for (float*& start : found) {
      if (!layout().is_live(start, shared.step)) start = zeros_.data();
    }
  }

  // With no search if these are the ids of read_for_update. `touch` gets the stamp of each row.
  void find_for_change(Ids ids, std::span<float*> starts, auto touch) {
    fetch(ids);
    const bool was_read = std::ranges::equal(ids, last_read_ids);
    if (was_read) std::copy_n(last_read_rows.begin(), ids.size(), starts.begin());
    if (was_read && !layout().has_stamps) return;
    for_each_piece_of(ids, [&](size_t first, Ids piece) {
      if (!was_read) find(piece, &starts[first]);
      for (size_t i = first; layout().has_stamps && i < first + piece.size(); ++i) {
        if (is_row(starts[i])) touch(layout().stamp(starts[i]));
      }
    });
  }

  // Calls add(stripe, newcomers) with the ids that have no row, and gives their places.
  std::span<const size_t> add_missing(Ids ids, std::span<float* const> starts, auto add) {
    missing_.resize(std::max(missing_.size(), ids.size()));
    size_t count = 0;
    constexpr size_t kRun = 64;  // most of which have no new id, once a table has grown
    vectorized([&count, starts = starts.data(), size = ids.size(), none = zeros_.data(),
                to = missing_.data()] {
      size_t found = 0;
      for (size_t first = 0; first < size; first += kRun) {
        const size_t end = std::min(first + kRun, size);
        if (std::count(starts + first, starts + end, none) == 0) continue;
        for (size_t i = first; i < end; ++i) {
          to[found] = i;
          found += starts[i] == none ? 1 : 0;
        }
      }
      count = found;
    });
    const std::span places(missing_.data(), count);
    for (const size_t i : places) newcomers_[stripe_of(ids[i])].push_back({ids[i], i});
    std::optional<ThreadPool::Use> alone;
    if (count < kLeastShare) alone.emplace(nullptr);
    const absl::Cleanup forget = [&] {
      for (auto& list : newcomers_) list.clear();
      note_change();
    };
    parallel_for(std::ssize(stripes),
                 [&](int64_t stripe, int /*slot*/) { add(stripes[stripe], newcomers_[stripe]); });
    return places;
  }

  // `noted`, unless it is null, gets each id's row.
  void read(Ids ids, const Column& column, Missing missing, std::span<float> out, float** noted) {
    if (out.size() < ids.size() * column.width) fail("there is no room for {} rows", ids.size());
    for_each_piece_of(ids, [&](size_t first, Ids piece) {
      std::array<float*, kPiece> found;  // NOLINT(*-member-init): find() fills it.
      const std::span starts(noted == nullptr ? found.data() : noted + first, piece.size());
      float* to = &out[first * column.width];
      find(piece, starts.data());
      get(starts, column, to);
      if (missing == Missing::kZeros || std::ranges::count(starts, zeros_.data()) == 0) return;
      // Which are missing cannot be predicted, so this does not branch on it.
      std::array<InitialValues::Row, kPiece> absent;  // NOLINT(*-member-init)
      size_t count = 0;
      for (size_t i = 0; i < piece.size(); ++i) {
        absent[count] = {piece[i], to + (i * column.width)};
        count += is_row(starts[i]) ? 0 : 1;
      }
      column.initializer.fill_rows(std::span(absent).first(count), 0, column.width);
    });
  }

  static void get(std::span<const float* const> rows, const Column& column, float* out) {
    column.width == 1 ? copy_column(rows, column, std::integral_constant<size_t, 1>(), out)
                      : copy_column(rows, column, column.width, out);
  }

  // The ids that have no entry. The others are marked as wanted.
  std::vector<int64_t> want(Ids ids) {
    std::vector<int64_t> unknown;
    std::array<float*, kPiece> starts;  // NOLINT(*-member-init)
    for (; !ids.empty(); ids = ids.subspan(std::min(kPiece, ids.size()))) {
      const Ids piece = ids.first(std::min(kPiece, ids.size()));
      find_entries(piece, starts.data());
      for (size_t i = 0; i < piece.size(); ++i) __builtin_prefetch(&layout().stamp(starts[i]), 1);
      for (size_t i = 0; i < piece.size(); ++i) {
        is_row(starts[i]) ? void(layout().stamp(starts[i]).wanted = 1)
                          : unknown.push_back(piece[i]);
      }
    }
    return unknown;
  }

  // Afterwards, none of these ids is on disk.
  void fetch(Ids ids) {
    if (storage.spill == nullptr) return;
    check_is_whole();
    std::vector<int64_t> unknown = want(ids);
    if (unknown.empty()) return;
    if (storage.spill->make_room(bytes_for(std::ssize(unknown)))) unknown = want(ids);
    std::vector<ColdRows::Place> places;
    for (const int64_t id : unknown) stripes[stripe_of(id)].expect(id, places);
    note_change();
    try {
      ColdRows::read(places, [&](const float* row, const ColdRows::Place& place) {
        stripes[stripe_of(layout().stamp(row).id)].take(row, place);
      });
    } catch (const Error& error) {
      damage_ = error.what();
      throw;
    }
  }

  // Rows that could not be read would otherwise pass for absent.
  void check_is_whole() const {
    if (!damage_.empty()) throw Error(damage_);
  }

  TableStorage storage;
  Stripe::Shared shared;
  std::vector<Stripe> stripes;
  // Of read_for_update, until the table changes.
  std::vector<int64_t> last_read_ids;
  std::vector<float*> last_read_rows;
  std::vector<float> discarded;

 private:
  [[nodiscard]] size_t stripe_of(int64_t id) const {
    return shard_of(id, layout().shards) & (shared.stripes - 1);
  }

  std::vector<const RowIndex*> indexes_;  // of the stripes
  std::vector<float> zeros_;
  int64_t bytes_ = 0;
  std::vector<size_t> missing_;
  std::vector<std::vector<Stripe::Newcomer>> newcomers_;
  size_t next_to_shed_ = 0;
  std::string damage_;
};

Table::Table(std::span<const Var* const> columns, uint64_t seed, const TableStorage& storage)
    : rows_(std::make_unique<Rows>(RowLayout(columns, seed, storage.spill != nullptr), storage)) {}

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

int64_t Table::size() const {
  if (!layout().expire_after) return rows_held();
  int64_t live = 0;
  for_each_row([&](const float*) { ++live; });
  return live;
}

int64_t Table::bytes() const { return rows_->bytes(); }

int64_t Table::bytes_for(int64_t rows) const {
  if (rows_->storage.spill != nullptr) return 0;
  return rows_->bytes_for(layout().max_rows ? std::min(rows, *layout().max_rows - rows_held())
                                            : rows);
}

int64_t Table::count_missing(Ids ids) const {
  std::vector<float*> starts(ids.size());
  for_each_piece_of(ids, [&](size_t first, Ids piece) { rows_->find(piece, &starts[first]); });
  return std::ranges::count_if(starts, [&](const float* start) { return !rows_->is_row(start); });
}

bool Table::needs_fetch(Ids ids) const {
  return rows_->storage.spill != nullptr && !rows_->want(ids).empty();
}

void Table::fetch(Ids ids) { rows_->fetch(ids); }

void Table::read(Ids ids, int column, Missing missing, std::span<float> out) const {
  std::unique_lock<std::mutex> turn;
  if (Spill* spill = rows_->storage.spill) turn = std::unique_lock(spill->mutex());
  rows_->fetch(ids);
  rows_->read(ids, layout().columns.at(column), missing, out, nullptr);
}

void Table::read_for_update(Ids ids, int column, std::span<float> out) {
  Rows& table = *rows_;
  table.fetch(ids);
  table.last_read_ids.clear();
  table.last_read_rows.resize(ids.size());
  table.read(ids, layout().columns.at(column), Missing::kInitialValue, out,
             table.last_read_rows.data());
  table.last_read_ids.assign(ids.begin(), ids.end());
}

void Table::write(Ids ids, int column, std::span<const float> values) {
  Rows& table = *rows_;
  check_range(layout().name, layout().columns.at(column).dtype, values);
  if (table.storage.spill != nullptr) table.storage.spill->check();
  std::vector<float*> starts;
  // In parts, so that a table that spills stays within its limit.
  for (size_t first = 0; first < ids.size(); first += starts.size()) {
    const Ids part = ids.subspan(first, std::min(ids.size() - first, 16 * kPiece));
    starts.resize(part.size());
    table.find_for_change(part, starts, [](Stamp&) {});
    table.add_missing(part, starts, [&](Stripe& stripe, auto& newcomers) {
      stripe.create(newcomers, starts, 0);
    });
    for (size_t i = 0; i < part.size(); ++i) {
      set(starts[i], column, &values[(first + i) * width(column)]);
      if (layout().has_stamps) layout().stamp(starts[i]).updated = table.shared.step;
    }
  }
  end_restore();
}

void Table::find_for_update(Ids ids, std::span<float*> rows) {
  Rows& table = *rows_;
  table.find_for_change(ids, rows, [now = table.shared.step + 1](Stamp& stamp) {
    stamp = {stamp.id, now, std::min(stamp.uses + 1U, Stamp::kMostUses) & Stamp::kMostUses, 0};
  });
  // The other tables drop their expired rows when they need the room.
  const bool sweeps = layout().expire_after && !layout().max_rows && table.storage.spill == nullptr;
  const auto places = table.add_missing(ids, rows, [&](Stripe& stripe, auto& newcomers) {
    // Looking at four rows for each that is added keeps expired ones under a third of the rest.
    if (sweeps) stripe.sweep((4 * newcomers.size()) + (ids.size() / table.stripes.size()));
    stripe.admit(newcomers, rows);
  });
  ++table.shared.step;
  if (layout().admit_after == 1 && !layout().max_rows) return;
  table.discarded.assign(places.size() * layout().value_floats, 0.0F);
  for (size_t i = 0; i < places.size(); ++i) {
    if (!table.is_row(rows[places[i]]))
      rows[places[i]] = &table.discarded[i * layout().value_floats];
  }
}

void Table::clear() { rows_ = std::make_unique<Rows>(layout(), rows_->storage); }

void Table::get(std::span<const float* const> rows, int column, float* out) const {
  Rows::get(rows, layout().columns.at(column), out);
}

void Table::set(float* row, int column, const float* values) const {
  const Column& to = layout().columns[column];
  if (to.dtype == RowDtype::kFloat32) return copy_floats(values, to.width, row + to.offset);
  check_range(layout().name, to.dtype, {values, to.width});
  pack_nearest(to.dtype, {values, to.width}, row + to.offset);
}

void Table::for_each_row(absl::FunctionRef<void(const float* row)> visit) const {
  rows_->check_is_whole();
  for (const Stripe& stripe : rows_->stripes) stripe.for_each_row(visit);
}

void Table::for_each_id(absl::FunctionRef<void(int64_t id)> visit) const {
  for (const Stripe& stripe : rows_->stripes) stripe.for_each_id(visit);
}

int64_t Table::age_of(const float* row) const {
  return rows_->shared.step - layout().stamp(row).updated;
}

void Table::reserve(int64_t rows) {
  if (rows_->storage.spill != nullptr) return;
  rows = std::min(rows, layout().max_rows.value_or(rows));
  for (Stripe& stripe : rows_->stripes) stripe.reserve(rows / rows_->stripes.size());
}

void Table::restore(Ids ids, Ids ages, Ids uses, std::span<float*> rows) {
  Rows& table = *rows_;
  // Choosing once for many rows keeps the same ones as choosing for each.
  constexpr double kTolerance = 0.25;
  for (Stripe& stripe : table.stripes) stripe.trim(kTolerance);
  if (Spill* spill = table.storage.spill) {
    spill->make_room(table.bytes_for(std::ssize(ids)));
    spill->check();
  }
  for_each_piece_of(ids, [&](size_t first, Ids piece) { table.find(piece, &rows[first]); });
  table.add_missing(ids, rows,
                    [&](Stripe& stripe, auto& newcomers) { stripe.create(newcomers, rows, 1); });
  for (size_t i = 0; layout().has_stamps && i < ids.size(); ++i) {
    Stamp& stamp = layout().stamp(rows[i]);
    if (!ages.empty())
      stamp.updated = table.shared.step - std::clamp<int64_t>(ages[i], 0, kMostSteps + 1);
    if (!uses.empty())
      stamp.uses = std::clamp<int64_t>(uses[i], 1, Stamp::kMostUses) & Stamp::kMostUses;
  }
}

void Table::end_restore() {
  for (Stripe& stripe : rows_->stripes) stripe.trim(0);
  rows_->note_change();
}

const Admission& Table::admission() const { return rows_->shared.admission; }

void Table::restore_admission(Ids ids, Ids steps) {
  if (layout().admit_after == 1) return;
  for (size_t i = 0; i < ids.size(); ++i) {
    rows_->shared.admission.forget(ids[i]);
    rows_->shared.admission.add(ids[i], std::clamp<int64_t>(steps[i], 0, kMostSteps));
  }
}

}  // namespace cleave
