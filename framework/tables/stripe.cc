#include "framework/tables/stripe.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "framework/base/error.h"
#include "framework/tables/sharding.h"

namespace cleave {
namespace {

// Rows are made this many at a time, so that they are still in cache when they get their values.
constexpr size_t kMadeAtOnce = 256;
// A full shard makes this much room at once, since it must look at all its rows to choose.
constexpr size_t kEvictedPart = 32;

}  // namespace

struct Stripe::Candidate {
  bool is_kept;
  double worth;
  float size;  // tells which have been trained most, if a checkpoint has not counted their uses
  int64_t id;
  Row row;  // or else it is on disk
  ColdRows::Place place;

  bool operator<(const Candidate& other) const {
    return std::tie(is_kept, worth, size, id) <
           std::tie(other.is_kept, other.worth, other.size, other.id);
  }
};

Stripe::Stripe(Shared& shared)
    : shared_(&shared),
      layout_(&shared.layout),
      index_(shared.pages),
      rows_(layout_->floats, shared.pages),
      shards_(layout_->max_rows ? std::max(layout_->shards / shared.stripes, 1U) : 0) {
  rows_.reserve(1);
  if (shared.disk != nullptr) cold_ = std::make_unique<ColdRows>(*layout_, *shared.disk);
}

size_t Stripe::bytes() const {
  const size_t row_bytes = (layout_->floats * sizeof(float)) + (shards_.empty() ? 0 : sizeof(Row));
  return (last_ * row_bytes) + index_.bytes() + (cold_ ? cold_->memory_bytes() : 0);
}

Stripe::Row Stripe::allocate() {
  if (first_free_ != RowIndex::kNone) {
    return std::exchange(first_free_, static_cast<Row>(stamp(first_free_).id));
  }
  if (last_ == std::numeric_limits<Row>::max()) {
    fail("one thread of a pserver can hold at most {} rows of a table in memory", last_);
  }
  rows_.reserve(size_t{last_} + 2);
  return ++last_;
}

Stripe::Row Stripe::add_entry(int64_t id) {
  const Row row = allocate();
  index_.insert(id, row);
  if (layout_->has_stamps) stamp(row) = {id, Stamp::kAbsent, 0, 0};
  if (!shards_.empty()) shard_at(shard_of(id, layout_->shards)).rows.push_back(row);
  return row;
}

void Stripe::erase(int64_t id) {
  if (const Row row = index_.find(id); row != RowIndex::kNone) drop(row);
}

void Stripe::drop(Row row) {
  if (frozen) copy_if_unread(stamp(row).id, row, frozen->copies);
  if (changes) {
    changes->changed.remove(row);
    changes->gone.push_back(int64_t{stamp(row).id});
  }
  index_.erase(stamp(row).id);
  held_ -= stamp(row).updated == Stamp::kAbsent ? 0 : 1;
  stamp(row) = {std::exchange(first_free_, row), Stamp::kAbsent, 0, 0};
}

void Stripe::create(std::span<const Newcomer> newcomers, std::span<float*> starts,
                    size_t first_column) {
  std::array<InitialValues::Row, kMadeAtOnce> made;  // NOLINT(*-member-init)
  while (!newcomers.empty()) {
    const auto some = newcomers.first(std::min(kMadeAtOnce, newcomers.size()));
    newcomers = newcomers.subspan(some.size());
    for (const Newcomer& newcomer : some) index_.prefetch({&newcomer.id, 1});
    size_t count = 0;
    for (const auto [id, place] : some) {
      // It may have an expired row, or be a repeat.
      const Row known = index_.find(id);
      const Row row = known == RowIndex::kNone ? add_entry(id) : known;
      starts[place] = rows_[row];
      if (known != RowIndex::kNone && (!layout_->has_stamps || is_live(row))) continue;
      touch(id, row);
      made[count++] = {id, starts[place]};
      shared_->admission.forget(id);
      held_ += !layout_->has_stamps || stamp(row).updated == Stamp::kAbsent ? 1 : 0;
      if (layout_->has_stamps) stamp(row) = {id, shared_->step, 1, 0};
      if (shards_.empty()) continue;
      const uint32_t shard = shard_of(id, layout_->shards);
      if (++shard_at(shard).count == layout_->quota(shard) + 1) overfull_.push_back(shard);
    }
    layout_->initialize(std::span(made).first(count), first_column);
  }
}

// Ids count in their own order, since that in which they came depends on the number of trainers.
void Stripe::admit(std::vector<Newcomer>& newcomers, std::span<float*> starts) {
  if (layout_->admit_after > 1) {
    std::ranges::sort(newcomers, {}, &Newcomer::id);
    std::erase_if(newcomers, [&](const Newcomer& newcomer) {
      return shared_->admission.add(newcomer.id, 1) < layout_->admit_after;
    });
  }
  if (layout_->max_rows) make_room(newcomers);
  create(newcomers, starts, 0);
  if (!layout_->has_stamps) return;
  for (const Newcomer& made : newcomers)
    layout_->stamp(starts[made.place]).updated = shared_->step + 1;
}

void Stripe::make_room(std::vector<Newcomer>& newcomers) {
  // In order of hash, those of a shard are together.
  std::ranges::sort(newcomers, {}, [](const Newcomer& one) { return mix_bits(one.id); });
  auto kept = newcomers.begin();
  for (auto first = newcomers.begin(); first != newcomers.end();) {
    const uint32_t shard = shard_of(first->id, layout_->shards);
    const auto end = std::find_if(first, newcomers.end(), [&](const Newcomer& one) {
      return shard_of(one.id, layout_->shards) != shard;
    });
    const auto coming = static_cast<size_t>(end - first);
    const size_t quota = layout_->quota(shard);
    const size_t& count = shard_at(shard).count;
    if (count + coming > quota) {
      std::vector<Candidate> rows = survey(shard, shared_->step + 1, false);
      // A new row would be worth 1.
      std::erase_if(rows, [](const Candidate& row) { return row.worth >= 1; });
      if (count + coming > quota) {
        evict(shard, rows, std::min(rows.size(), count + coming - quota + (quota / kEvictedPart)));
      }
    }
    const size_t room = std::min(coming, quota - std::min(count, quota));
    for (const Newcomer& newcomer : std::span(first, room)) *kept++ = newcomer;
    first = end;
  }
  newcomers.erase(kept, newcomers.end());
}

std::vector<Stripe::Candidate> Stripe::survey(uint32_t shard, int64_t step, bool weighs) {
  std::vector<Candidate> live;
  const auto add = [&](const float* start, Row row, const ColdRows::Place& place) {
    const Stamp& stamp = layout_->stamp(start);
    live.push_back({false, stamp.worth(step), weighs ? layout_->size_of_values(start) : 0, stamp.id,
                    row, place});
  };
  std::vector<Row>& rows = shard_at(shard).rows;
  live.reserve(rows.size());
  for (const Row row : rows) __builtin_prefetch(&stamp(row));
  std::erase_if(rows, [&](Row row) {
    const bool stays = is_live(row);
    stays ? add(rows_[row], row, {}) : drop(row);
    return !stays;
  });
  if (cold_) {
    const uint64_t span = std::numeric_limits<uint64_t>::max() / layout_->shards;
    const uint64_t first = shard * (span + 1);
    cold_->for_each(first, first + span, [&](const float* row, const ColdRows::Place& place) {
      if (shard_of(layout_->stamp(row).id, layout_->shards) != shard) return;
      layout_->is_live(row, shared_->step) ? add(row, RowIndex::kNone, place) : place.remove();
    });
  }
  shard_at(shard).count = live.size();
  return live;
}

void Stripe::evict(uint32_t shard, std::span<Candidate> candidates, size_t count) {
  if (count == 0) return;
  std::nth_element(candidates.begin(), candidates.first(count).end(), candidates.end());
  for (const Candidate& one : candidates.first(count)) {
    one.row == RowIndex::kNone ? one.place.remove() : drop(one.row);
  }
  std::erase_if(shard_at(shard).rows, [&](Row row) { return !is_live(row); });
  shard_at(shard).count -= count;
}

void Stripe::trim(double tolerance, std::span<const int64_t> kept) {
  std::erase_if(overfull_, [&](uint32_t shard) {
    const size_t quota = layout_->quota(shard);
    const size_t count = shard_at(shard).count;
    if (static_cast<double>(count) <= (1 + tolerance) * static_cast<double>(quota)) {
      return count <= quota;
    }
    std::vector<Candidate> rows = survey(shard, shared_->step, true);
    for (Candidate& row : rows) row.is_kept = std::ranges::binary_search(kept, row.id);
    evict(shard, rows, rows.size() - std::min(rows.size(), quota));
    return true;
  });
}

void Stripe::sweep(size_t count) {
  const auto drop_if_expired = [&](Row row) {
    const bool has_expired = stamp(row).updated != Stamp::kAbsent && !is_live(row);
    if (has_expired) drop(row);
    return has_expired;
  };
  count = std::min<size_t>(count, last_ + shards_.size());
  if (shards_.empty()) {
    for (; count > 0; --count) drop_if_expired(swept_ = swept_ >= last_ ? 1 : swept_ + 1);
    return;
  }
  for (sweep_due_ += static_cast<int64_t>(count); sweep_due_ > 0;) {
    std::vector<Row>& rows = shards_[swept_shard_++ % shards_.size()].rows;
    sweep_due_ -= std::max<int64_t>(std::ssize(rows), 1);
    std::erase_if(rows, drop_if_expired);
  }
}

void Stripe::sweep_all() {
  sweep_due_ = 0;
  sweep(last_ + shards_.size());
}

void Stripe::for_each_row(absl::FunctionRef<void(const float* row)> visit) const {
  for (size_t row = 1; row <= last_; ++row) {
    if (!layout_->has_stamps || is_live(row)) visit(rows_[row]);
  }
  if (!cold_) return;
  cold_->for_each(0, std::numeric_limits<uint64_t>::max(), [&](const float* row, const auto&) {
    if (layout_->is_live(row, shared_->step)) visit(row);
  });
}

void Stripe::copy_if_unread(int64_t id, Row row, CopiedRows& to) {
  if (!frozen->unread.remove(row)) return;
  // The snapshot began with a sweep, so every row that it has was live then.
  if (layout_->has_stamps && stamp(row).updated == Stamp::kAbsent) return;
  to.add(layout_->has_stamps ? stamp(row).id : id, rows_[row], layout_->floats);
}

void Stripe::bound_changes() {
  constexpr size_t kFew = 1024;
  if (changes && changes->changed.listed().size() + changes->gone.size() > (held_ / 2) + kFew)
    changes.reset();
}

void Stripe::expect(int64_t id, std::vector<ColdRows::Place>& places) {
  if (index_.find(id) != RowIndex::kNone) return;
  stamp(add_entry(id)).wanted = 1;
  cold_->add_places(id, places);
}

void Stripe::take(const float* cold_row, const ColdRows::Place& place) {
  const Row row = index_.find(layout_->stamp(cold_row).id);
  // The tag was another id's, or two ids have led to this place.
  if (row == RowIndex::kNone || *place.tag == 0) return;
  std::copy_n(cold_row, layout_->floats, rows_[row]);
  stamp(row).wanted = 1;
  place.remove();
  ++held_;
}

void Stripe::shed() {
  // Within the time that a row spends in memory, how often it is used says more than how lately.
  constexpr int64_t kRoundsOfNoAge = 16;
  const int64_t later = shared_->step + (kRoundsOfNoAge * (shared_->step - shed_at_));
  shed_at_ = shared_->step;
  std::vector<std::pair<float, Row>> unwanted;
  std::vector<bool> stays(size_t{last_} + 1);
  for (size_t row = 1; row <= last_; ++row) {
    stays[row] = stamp(row).wanted != 0 || is_live(row);
    if (stamp(row).wanted == 0 && stays[row]) unwanted.emplace_back(stamp(row).worth(later), row);
  }
  std::vector<const float*> leaving(std::min(unwanted.size(), (held_ + 3) / 4));
  std::ranges::nth_element(unwanted, unwanted.begin() + std::ssize(leaving));
  for (size_t i = 0; i < leaving.size(); ++i) {
    leaving[i] = rows_[unwanted[i].second];
    stays[unwanted[i].second] = false;
  }
  cold_->put(leaving, shared_->step);

  // The rest close ranks, so that the memory can go to any table.
  const size_t count = std::ranges::count(stays, true);
  std::vector<int64_t> ids(count);
  std::vector<Row> rows(count);
  for (Shard& shard : shards_) shard.rows.clear();
  held_ = 0;
  for (size_t row = 1, from = last_; row <= count; ++row) {
    if (!stays[row]) {
      while (!stays[from]) --from;
      std::copy_n(rows_[from--], layout_->floats, rows_[row]);
    }
    stamp(row).wanted = 0;
    held_ += stamp(row).updated == Stamp::kAbsent ? 0 : 1;
    ids[row - 1] = stamp(row).id;
    rows[row - 1] = row;
    if (!shards_.empty()) shard_at(shard_of(ids[row - 1], layout_->shards)).rows.push_back(row);
  }
  rows_.release_from(count + 1);
  last_ = count;
  first_free_ = RowIndex::kNone;
  index_ = RowIndex(shared_->pages);
  index_.reserve(count + (count / 3));
  index_.insert(ids, rows);
}

}  // namespace cleave
