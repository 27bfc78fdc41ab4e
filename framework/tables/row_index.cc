#include "framework/tables/row_index.h"

#include <algorithm>
#include <random>

#include "framework/base/hash.h"
#include "framework/base/simd.h"

namespace cleave {
namespace {

constexpr size_t kFirstBuckets = 4;

// Of the five entries in a bucket, 3.5 are in use on average when growth starts.
constexpr size_t most_entries(size_t buckets) { return buckets * 7 / 2; }

// A small index doubles, which is quicker; a large one adds two fifths, which wastes less.
constexpr size_t grown(size_t buckets) {
  return buckets < (size_t{1} << 18U) ? buckets * 2 : buckets * 7 / 5;
}

// Nothing depends on where an entry is, so the hash can differ between processes. Then no choice
// of ids crowds one bucket, not even a pserver's, which share the top bits of their unsalted hash.
uint64_t process_salt() {
  static const uint64_t salt = [] {
    std::random_device random;
    return (uint64_t{random()} << 32U) | random();
  }();
  return salt;
}

uint64_t hash_of(int64_t id, uint64_t salt) { return mix_bits(static_cast<uint64_t>(id) ^ salt); }

size_t index_of(uint64_t hash, size_t buckets) { return ((hash >> 32U) * buckets) >> 32U; }

}  // namespace

// Searches never wrap around. The room after the last home would hold every entry, and in a large
// array it is address space only.
RowIndex::Array::Array(size_t count, PageSize page_size)
    : buckets(count), pages(2 * count * sizeof(Bucket), page_size) {}

RowIndex::RowIndex(PageSize page_size)
    : page_size_(page_size), salt_(process_salt()), current_(kFirstBuckets, page_size) {}

// A copy of what says where an id is, which a loop can keep in registers.
struct RowIndex::Layout {
  uint64_t salt;
  size_t carried;
  size_t buckets;
  size_t next_buckets;
  Bucket* start;
  Bucket* next_start;

  [[nodiscard]] Bucket* home(int64_t id) const { return home_of(hash_of(id, salt)); }
  [[nodiscard]] Bucket* home_of(uint64_t hash) const {
    const size_t index = index_of(hash, buckets);
    Bucket* const moved = next_start + index_of(hash, next_buckets);
    Bucket* const unmoved = start + index;
    return index < carried ? moved : unmoved;
  }
};

RowIndex::Layout RowIndex::layout() const {
  return {salt_,
          carried_,
          current_.buckets,
          next_.buckets,
          current_.pages.as<Bucket>(),
          next_.pages.as<Bucket>()};
}

// Which entry matches cannot be predicted, so this does not branch on it.
RowIndex::Row RowIndex::match(const Bucket& bucket, int64_t id) {
  Row row = kNone;
  for (int i = 0; i < Bucket::kEntries; ++i) {
    row |= bucket.rows[i] & -static_cast<Row>(bucket.ids[i] == id);
  }
  return row;
}

RowIndex::Row RowIndex::search(const Bucket* bucket, int64_t id) {
  for (;; ++bucket) {
    const Row row = match(*bucket, id);
    if (row != kNone || bucket->overflowed == 0) return row;
  }
}

// A bucket's entries in use come first.
void RowIndex::place(Bucket* bucket, int64_t id, Row row) {
  for (; bucket->rows.back() != kNone; ++bucket) ++bucket->overflowed;
  int used = 0;
  for (const Row other : bucket->rows) used += static_cast<int>(other != kNone);
  bucket->ids[used] = id;
  bucket->rows[used] = row;
}

RowIndex::Row RowIndex::find(int64_t id) const { return search(layout().home(id), id); }

void RowIndex::find(std::span<const int64_t> ids, std::span<Row> rows) const {
  std::array<const Bucket*, kMostAtOnce> homes;  // NOLINT(*-member-init)
  for (size_t first = 0; first < ids.size(); first += kMostAtOnce) {
    const auto piece = ids.subspan(first, std::min(kMostAtOnce, ids.size() - first));
    vectorized([piece, layout = layout(), to = homes.data()] {
      for (size_t i = 0; i < piece.size(); ++i) to[i] = layout.home(piece[i]);
    });
    for (size_t i = 0; i < piece.size(); ++i) __builtin_prefetch(homes[i]);
    search_all(homes.data(), piece, &rows[first]);
  }
}

void RowIndex::find_each(std::span<const RowIndex* const> indexes, const uint8_t* which,
                         std::span<const int64_t> ids, Row* rows) {
  std::array<Layout, 256> layouts;               // NOLINT(*-member-init)
  std::array<uint64_t, kMostAtOnce> hashes;      // NOLINT(*-member-init)
  std::array<const Bucket*, kMostAtOnce> homes;  // NOLINT(*-member-init)
  // Other threads may be changing the indexes that none of these ids is in.
  std::array<bool, 256> is_used{};
  for (size_t i = 0; i < ids.size(); ++i) is_used[which[i]] = true;
  for (size_t i = 0; i < indexes.size(); ++i) {
    if (is_used[i]) layouts[i] = indexes[i]->layout();
  }
  vectorized([ids, salt = process_salt(), to = hashes.data()] {
    for (size_t i = 0; i < ids.size(); ++i) to[i] = hash_of(ids[i], salt);
  });
  for (size_t i = 0; i < ids.size(); ++i) {
    const Layout& layout = layouts[which[i]];
    homes[i] = layout.carried == 0 ? layout.start + index_of(hashes[i], layout.buckets)
                                   : layout.home_of(hashes[i]);
    __builtin_prefetch(homes[i]);
  }
  search_all(homes.data(), ids, rows);
}

void RowIndex::invert(size_t first, std::span<int64_t> ids, uint32_t piece, uint32_t pieces) const {
  int64_t unwanted = 0;
  const uint64_t hashes = UINT64_MAX / pieces;
  const auto scan = [&](const Array& array, size_t least) {
    const Bucket* buckets = array.pages.as<Bucket>();
    const size_t from = std::max(least, index_of(piece * hashes, array.buckets));
    const size_t end = std::min(index_of((piece + 1) * hashes, array.buckets) + 1, array.buckets);
    for (size_t at = from; at < end || (at > from && buckets[at - 1].overflowed > 0); ++at) {
      for (int i = 0; i < Bucket::kEntries; ++i) {
        const size_t place = buckets[at].rows[i] - first;
        *(place < ids.size() ? &ids[place] : &unwanted) = buckets[at].ids[i];
      }
    }
  };
  scan(current_, carried_);
  scan(next_, 0);
}

void RowIndex::search_all(const Bucket* const* homes, std::span<const int64_t> ids, Row* rows) {
  // A search that must go on is put off, since its branch and its second miss would stall the rest.
  std::array<uint32_t, kMostAtOnce> unfinished;  // NOLINT(*-member-init)
  size_t count = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    const Bucket& bucket = *homes[i];
    const Row row = match(bucket, ids[i]);
    rows[i] = row;
    unfinished[count] = i;
    count += static_cast<size_t>(row == kNone) & static_cast<size_t>(bucket.overflowed != 0);
  }
  for (const size_t i : std::span(unfinished).first(count)) __builtin_prefetch(homes[i] + 1);
  for (const size_t i : std::span(unfinished).first(count)) rows[i] = search(homes[i] + 1, ids[i]);
}

void RowIndex::prefetch(std::span<const int64_t> ids) const {
  for (const int64_t id : ids) __builtin_prefetch(layout().home(id), 1);
  asm volatile("");  // or GCC takes the function for one with no effect, and drops its calls
}

void RowIndex::reserve(size_t count) {
  if (size_ > 0 || next_.buckets > 0 || count <= most_entries(current_.buckets)) return;
  current_ = Array((count * 2 / most_entries(2)) + 1, page_size_);
}

void RowIndex::insert(int64_t id, Row row) {
  if (size_ >= most_entries(current_.buckets) || next_.buckets > 0) grow();
  place(layout().home(id), id, row);
  ++size_;
}

void RowIndex::insert(std::span<const int64_t> ids, std::span<const Row> rows) {
  constexpr size_t kAhead = 24;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i + kAhead < ids.size()) prefetch(ids.subspan(i + kAhead, 1));
    insert(ids[i], rows[i]);
  }
}

void RowIndex::erase(int64_t id) {
  for (Bucket* bucket = layout().home(id);; ++bucket) {
    const auto used = std::ranges::find(bucket->rows, kNone) - bucket->rows.begin();
    for (int i = 0; i < used; ++i) {
      if (bucket->ids[i] != id) continue;
      bucket->ids[i] = bucket->ids[used - 1];
      bucket->rows[i] = bucket->rows[used - 1];
      bucket->rows[used - 1] = kNone;
      --size_;
      return;
    }
    --bucket->overflowed;
  }
}

void RowIndex::grow() {
  if (next_.buckets == 0) next_ = Array(grown(current_.buckets), page_size_);
  carry_some();
  if (carried_ < current_.buckets) return;
  current_ = std::exchange(next_, {});
  carried_ = 0;
}

// Growth ends after one insertion per four old buckets, long before the old array could fill.
void RowIndex::carry_some() {
  constexpr size_t kBucketsAtOnce = 4;
  const size_t end = std::min(carried_ + kBucketsAtOnce, current_.buckets);
  const Bucket* buckets = current_.pages.as<Bucket>();
  for (size_t at = carried_; at < end || buckets[at - 1].overflowed > 0; ++at) {
    const Bucket& bucket = buckets[at];
    for (int i = 0; i < Bucket::kEntries && bucket.rows[i] != kNone; ++i) {
      const uint64_t hash = hash_of(bucket.ids[i], salt_);
      const size_t old_home = index_of(hash, current_.buckets);
      if (old_home >= carried_ && old_home < end) {
        place(next_.pages.as<Bucket>() + index_of(hash, next_.buckets), bucket.ids[i],
              bucket.rows[i]);
      }
    }
  }
  carried_ = end;
  current_.pages.release_front(carried_ * sizeof(Bucket));
}

size_t RowIndex::bytes() const {
  const size_t touched = carried_ * next_.buckets / current_.buckets;
  return (current_.buckets - carried_ + touched) * sizeof(Bucket);
}

}  // namespace cleave
