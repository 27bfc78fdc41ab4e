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

// Huge pages would waste much of a small stripe, which a limit must count.
PageSize pages_for(const TableStorage& storage) {
  constexpr int64_t kLarge = int64_t{8} << 30U;
  return storage.spill == nullptr || storage.spill->limit() >= kLarge ? PageSize::kHuge
                                                                      : PageSize::kSmall;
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
  stripes[next_to_shed_].shed();
  note_change();
  next_to_shed_ = (next_to_shed_ + 1) % stripes.size();
  return next_to_shed_ == 0;
}

int64_t StripedRows::bytes_for(int64_t rows) const {
  constexpr size_t kIndexBytes = 20;  // for each row, when the index is about to grow
  return rows * static_cast<int64_t>((layout().floats * sizeof(float)) + kIndexBytes);
}

void StripedRows::note_change() {
  shared_ids_.clear();
  size_t bytes = shared.admission.bytes();
  for (const Stripe& stripe : stripes) bytes += stripe.bytes();
  bytes_ = static_cast<int64_t>(bytes);
}

size_t StripedRows::stripe_of(int64_t id) const {
  return shard_of(id, layout().shards) & (shared.stripes - 1);
}

const Stripe* StripedRows::only_stripe(int part, int parts) const {
  return std::ssize(stripes) == parts ? &stripes[part] : nullptr;
}

void StripedRows::find_entries(Ids piece, float** rows, const Stripe* only) {
  std::array<RowIndex::Row, kPiece> numbers;  // NOLINT(*-member-init)
  const auto point = [&, none = zeros_.data()](auto stripe_at) {
    for (size_t i = 0; i < piece.size(); ++i) {
      float* const start = stripe_at(i).start_of(numbers[i]);
      rows[i] = numbers[i] == RowIndex::kNone ? none : start;
    }
  };
  if (only != nullptr) {
    only->index().find(piece, numbers);
    point([only](size_t) -> const Stripe& { return *only; });
    return;
  }
  std::array<uint8_t, kPiece> which;  // NOLINT(*-member-init)
  find_stripes(piece, layout().shards, shared.stripes, which.data());
  RowIndex::find_each(indexes_, which.data(), piece, numbers.data());
  point([&, all = stripes.data()](size_t i) -> const Stripe& { return all[which[i]]; });
}

void StripedRows::find(Ids piece, float** rows, const Stripe* only) {
  find_entries(piece, rows, only);
  if (!layout().has_stamps) return;
  const std::span found(rows, piece.size());
  for (const float* row : found) __builtin_prefetch(&layout().stamp(row));
  for (float*& row : found) {
    if (!layout().is_live(row, shared.step)) row = zeros_.data();
  }
}

void StripedRows::divide(Ids ids) {
  constexpr int64_t kLeastPart = 256;
  if (ids.size() > UINT32_MAX) fail("cannot look up {} rows at once", ids.size());
  shared_ids_.clear();
  part_count_ = std::min(parts_for(std::ssize(ids) / kLeastPart), static_cast<int>(stripes.size()));
  while (std::ssize(parts_) < part_count_)
    parts_.push_back({.number = static_cast<int>(parts_.size())});
}

void StripedRows::search(Ids ids, Part& part,
                         absl::FunctionRef<void(Part&, size_t first, size_t count)> found) {
  select_part(ids, {part.number, part_count_, shared.stripes, layout().shards}, part.places);
  part.ids.resize(part.places.size());
  part.rows.resize(part.places.size());
  std::ranges::transform(part.places, part.ids.begin(),
                         [ids](uint32_t place) { return ids[place]; });
  for (size_t first = 0; first < part.ids.size(); first += kPiece) {
    const Ids piece = Ids(part.ids).subspan(first, std::min(kPiece, part.ids.size() - first));
    find(piece, &part.rows[first], only_stripe(part.number, part_count_));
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
  parallel_parts(part_count_, [&](int part) {
    if (!was_read) search(ids, parts_[part], [](Part&, size_t, size_t) {});
    found(parts_[part]);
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

std::vector<int64_t> StripedRows::want(Ids ids) {
  std::vector<int64_t> unknown;
  std::array<float*, kPiece> rows;  // NOLINT(*-member-init)
  for (; !ids.empty(); ids = ids.subspan(std::min(kPiece, ids.size()))) {
    const Ids piece = ids.first(std::min(kPiece, ids.size()));
    find_entries(piece, rows.data(), nullptr);
    for (size_t i = 0; i < piece.size(); ++i) __builtin_prefetch(&layout().stamp(rows[i]));
    for (size_t i = 0; i < piece.size(); ++i) {
      Stamp& stamp = layout().stamp(rows[i]);
      if (rows[i] == no_row()) {
        unknown.push_back(piece[i]);
      } else if (stamp.wanted == 0) {
        stamp.wanted = 1;
      }
    }
  }
  return unknown;
}

void StripedRows::fetch(Ids ids) {
  if (storage.spill == nullptr) return;
  check_is_whole();
  if (std::ranges::equal(ids, shared_ids_)) return;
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

void StripedRows::check_is_whole() const {
  if (!damage_.empty()) throw Error(damage_);
}

}  // namespace cleave
