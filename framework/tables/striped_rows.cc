#include "framework/tables/striped_rows.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <array>
#include <bit>

#include "framework/base/error.h"
#include "framework/base/thread_pool.h"
#include "framework/tables/sharding.h"

namespace cleave {
namespace {

// A table that spills moves the rows of one stripe at a time, which must not take long.
uint32_t stripes_for(const TableStorage& storage, const RowLayout& layout) {
  uint64_t stripes = stripes_for_threads(storage.threads);
  if (storage.spill != nullptr) {
    const uint64_t of_16_mib = static_cast<uint64_t>(storage.spill->limit()) >> 24U;
    stripes = std::max({stripes, uint64_t{16}, std::bit_floor(of_16_mib)});
  }
  return std::min<uint64_t>({stripes, kMostStripes, layout.shards});
}

// Each stripe wastes part of its last huge pages, which no limit counts.
PageSize pages_for(const TableStorage& storage) {
  if (storage.spill != nullptr && storage.spill->limit() < int64_t{8} << 30U)
    return PageSize::kSmall;
  return storage.spill != nullptr || storage.threads > 2 ? PageSize::kHugeIfLarge : PageSize::kHuge;
}

}  // namespace

StripedRows::StripedRows(RowLayout layout, const TableStorage& storage)
    : storage(storage),
      shared{.stripes = stripes_for(storage, layout),
             .layout = std::move(layout),
             .pages = pages_for(storage),
             .disk = storage.spill == nullptr ? nullptr : &storage.spill->disk()},
      zeros_(shared.layout.floats) {
  stripes.reserve(shared.stripes);
  while (stripes.size() < shared.stripes) indexes_.push_back(&stripes.emplace_back(shared).index());
  if (storage.spill != nullptr) storage.spill->add(*this);
  note_change();
}

StripedRows::~StripedRows() {
  if (storage.spill != nullptr) storage.spill->remove(*this);
}

bool StripedRows::has_rows_in_memory() const {
  return std::ranges::any_of(indexes_, [](const RowIndex* index) { return index->size() > 0; });
}

bool StripedRows::shed() {
  // A few at once, but not so many that much memory then lies unused.
  const size_t count = std::min({static_cast<size_t>(parallel_threads()), 1 + (stripes.size() / 16),
                                 stripes.size() - next_to_shed_});
  const absl::Cleanup recount = [&] { note_change(); };
  parallel_for(static_cast<int64_t>(count),
               [&](int64_t i, int /*slot*/) { stripes[next_to_shed_ + i].shed(); });
  next_to_shed_ = (next_to_shed_ + count) % stripes.size();
  return next_to_shed_ == 0;
}

int64_t StripedRows::bytes_for(int64_t rows) const {
  constexpr size_t kIndexBytes = 20;  // for each row, when the index is about to grow
  return rows * static_cast<int64_t>((layout().floats * sizeof(float)) + kIndexBytes);
}

void StripedRows::note_change() {
  shared_ids_.clear();
  size_t bytes = shared.admission.bytes();
  for (Stripe& stripe : stripes) {
    stripe.bound_changes();
    bytes += stripe.bytes();
  }
  bytes_ = static_cast<int64_t>(bytes);
}

void StripedRows::trim(double tolerance, Ids kept) {
  for (Stripe& stripe : stripes) stripe.trim(tolerance, kept);
  note_change();
}

size_t StripedRows::stripe_of(int64_t id) const {
  return shard_of(id, layout().shards) & (shared.stripes - 1);
}

const Stripe* StripedRows::only_stripe(int part, int parts) const {
  return std::ssize(stripes) == parts ? &stripes[part] : nullptr;
}

void StripedRows::find_entries(Ids piece, float** rows, Stripe::Row* numbers, const Stripe* only) {
  const auto point = [&, none = zeros_.data()](auto stripe_at) {
    for (size_t i = 0; i < piece.size(); ++i) {
      float* const start = stripe_at(i).start_of(numbers[i]);
      rows[i] = numbers[i] == RowIndex::kNone ? none : start;
    }
  };
  if (only != nullptr) {
    only->index().find(piece, {numbers, piece.size()});
    point([only](size_t) -> const Stripe& { return *only; });
    return;
  }
  std::array<uint8_t, kPiece> which;  // NOLINT(*-member-init)
  find_stripes(piece, layout().shards, shared.stripes, which.data());
  RowIndex::find_each(indexes_, which.data(), piece, numbers);
  point([&, all = stripes.data()](size_t i) -> const Stripe& { return all[which[i]]; });
}

void StripedRows::find(Ids piece, float** rows) {
  std::array<Stripe::Row, kPiece> numbers;  // NOLINT(*-member-init)
  find(piece, rows, numbers.data(), only_stripe(0, 1));
}

void StripedRows::find(Ids piece, float** rows, Stripe::Row* numbers, const Stripe* only) {
  find_entries(piece, rows, numbers, only);
  if (!layout().has_stamps) return;
  const std::span found(rows, piece.size());
  for (const float* row : found) __builtin_prefetch(&layout().stamp(row));
  for (float*& row : found) {
    if (!layout().is_live(row, shared.step)) row = zeros_.data();
  }
}

int StripedRows::parts_for_ids(size_t ids) const {
  constexpr size_t kLeastPart = 256;
  if (ids > UINT32_MAX) fail("cannot look up {} rows at once", ids);
  return std::min(parts_for(static_cast<int64_t>(ids / kLeastPart)),
                  static_cast<int>(stripes.size()));
}

void StripedRows::divide(Ids ids) {
  shared_ids_.clear();
  part_count_ = parts_for_ids(ids.size());
  while (std::ssize(parts_) < part_count_)
    parts_.push_back({.number = static_cast<int>(parts_.size())});
}

void StripedRows::select(Ids ids, int parts, Part& part) const {
  select_part(ids, {part.number, parts, shared.stripes, layout().shards}, part.places);
  part.ids.resize(part.places.size());
  part.rows.resize(part.places.size());
  part.numbers.resize(part.places.size());
  std::ranges::transform(part.places, part.ids.begin(),
                         [ids](uint32_t place) { return ids[place]; });
}

void StripedRows::search(Ids ids, Part& part,
                         absl::FunctionRef<void(Part&, size_t first, size_t count)> found) {
  select(ids, part_count_, part);
  for (size_t first = 0; first < part.ids.size(); first += kPiece) {
    const Ids piece = Ids(part.ids).subspan(first, std::min(kPiece, part.ids.size() - first));
    find(piece, &part.rows[first], &part.numbers[first], only_stripe(part.number, part_count_));
    found(part, first, piece.size());
  }
}

void StripedRows::read(Ids ids,
                       absl::FunctionRef<void(Part& part, size_t first, size_t count)> found) {
  fetch(ids);
  divide(ids);
  parallel_parts(part_count_, [&](int part) { search(ids, parts_[part], found); });
  shared_ids_.assign(ids.begin(), ids.end());
}

void StripedRows::change(Ids ids, absl::FunctionRef<void(Part& part)> found) {
  const bool was_read = !ids.empty() && std::ranges::equal(ids, shared_ids_);
  if (!was_read) divide(ids);
  const absl::Cleanup count = [&] { note_change(); };
  const bool is_watched = std::ranges::any_of(
      stripes, [](const Stripe& stripe) { return stripe.changes || stripe.frozen; });
  parallel_parts(part_count_, [&](int number) {
    Part& part = parts_[number];
    if (!was_read) search(ids, part, [](Part&, size_t, size_t) {});
    const bool has_one = std::ssize(stripes) == part_count_;
    for (size_t i = 0; is_watched && i < part.ids.size(); ++i) {
      if (part.rows[i] == no_row()) continue;
      stripes[has_one ? number : stripe_of(part.ids[i])].touch(part.ids[i], part.numbers[i]);
    }
    found(part);
  });
}

void StripedRows::add_missing(
    Part& part, absl::FunctionRef<void(Stripe&, std::vector<Stripe::Newcomer>&)> add) {
  std::vector<std::vector<Stripe::Newcomer>> by_stripe(stripes.size());
  for (auto row = part.rows.begin();
       (row = std::find(row, part.rows.end(), no_row())) != part.rows.end(); ++row) {
    const auto place = static_cast<size_t>(row - part.rows.begin());
    by_stripe[stripe_of(part.ids[place])].push_back({part.ids[place], place});
  }
  for (size_t stripe = part.number; stripe < stripes.size(); stripe += part_count_) {
    add(stripes[stripe], by_stripe[stripe]);
  }
}

size_t StripedRows::want(Ids ids) {
  const int count = parts_for_ids(ids.size());
  unknown_.resize(count);
  parallel_parts(count, [&](int number) {
    Part& part = unknown_[number];
    part.number = number;
    select(ids, count, part);
    size_t unknown = 0;
    for (size_t first = 0; first < part.ids.size(); first += kPiece) {
      const auto rows =
          std::span(part.rows).subspan(first, std::min(kPiece, part.ids.size() - first));
      find_entries(Ids(part.ids).subspan(first, rows.size()), rows.data(), &part.numbers[first],
                   nullptr);
      for (const float* row : rows) __builtin_prefetch(&layout().stamp(row));
      for (size_t i = 0; i < rows.size(); ++i) {
        if (rows[i] == no_row()) {
          part.ids[unknown++] = part.ids[first + i];
        } else if (Stamp& stamp = layout().stamp(rows[i]); stamp.wanted == 0) {
          stamp.wanted = 1;
        }
      }
    }
    part.ids.resize(unknown);
  });
  size_t total = 0;
  for (const Part& part : unknown_) total += part.ids.size();
  return total;
}

void StripedRows::fetch(Ids ids) {
  if (storage.spill == nullptr) return;
  check_is_whole();
  if (std::ranges::equal(ids, shared_ids_)) return;
  const size_t unknown = want(ids);
  if (unknown == 0) return;
  if (storage.spill->make_room(bytes_for(static_cast<int64_t>(unknown)))) want(ids);
  const absl::Cleanup recount = [&] { note_change(); };
  try {
    parallel_parts(static_cast<int>(unknown_.size()), [&](int part) {
      std::vector<ColdRows::Place> places;
      for (const int64_t id : unknown_[part].ids) stripes[stripe_of(id)].expect(id, places);
      ColdRows::read(places, [&](const float* row, const ColdRows::Place& place) {
        stripes[stripe_of(layout().stamp(row).id)].take(row, place);
      });
    });
  } catch (const Error& error) {
    damage_ = error.what();
    throw;
  }
}

void StripedRows::check_is_whole() const {
  if (!damage_.empty()) throw Error(damage_);
}

}  // namespace cleave
