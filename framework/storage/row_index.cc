#include "framework/storage/row_index.h"

#include <algorithm>
#include <random>

#include "framework/base/hash.h"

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

}  // namespace

// Searches never wrap around. The room after the last home would hold every entry, and in a large
// array it is address space only.
RowIndex::Array::Array(size_t count) : buckets(count), pages(2 * count * sizeof(Bucket)) {}

size_t RowIndex::Array::index_of(uint64_t hash) const { return ((hash >> 32U) * buckets) >> 32U; }

RowIndex::RowIndex() : salt_(process_salt()), current_(kFirstBuckets) {}

uint64_t RowIndex::hash_of(int64_t id) const { return mix_bits(static_cast<uint64_t>(id) ^ salt_); }

RowIndex::Bucket* RowIndex::home(uint64_t hash) const {
  return current_.index_of(hash) < carried_ ? next_.home(hash) : current_.home(hash);
}

RowIndex::Row RowIndex::search(const Bucket* bucket, int64_t id) {
  for (;; ++bucket) {
    // Which entry matches cannot be predicted, so this does not branch on it.
    Row row = kNone;
    for (int i = 0; i < Bucket::kEntries; ++i) {
      row |= bucket->rows[i] & -static_cast<Row>(bucket->ids[i] == id);
    }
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

RowIndex::Row RowIndex::find(int64_t id) const { return search(home(hash_of(id)), id); }

void RowIndex::find(std::span<const int64_t> ids, std::span<Row> rows) const {
  constexpr size_t kAhead = 32;
  std::array<const Bucket*, kAhead> homes{};
  for (size_t i = 0; i < ids.size() + kAhead; ++i) {
    const Bucket*& bucket = homes[i % kAhead];
    if (i >= kAhead) rows[i - kAhead] = search(bucket, ids[i - kAhead]);
    if (i < ids.size()) {
      bucket = home(hash_of(ids[i]));
      __builtin_prefetch(bucket);
    }
  }
}

void RowIndex::reserve(size_t count) {
  if (size_ > 0 || next_.buckets > 0 || count <= most_entries(current_.buckets)) return;
  current_ = Array((count * 2 / most_entries(2)) + 1);
}

void RowIndex::insert(int64_t id, Row row) {
  if (size_ >= most_entries(current_.buckets) || next_.buckets > 0) grow();
  place(home(hash_of(id)), id, row);
  ++size_;
}

void RowIndex::erase(int64_t id) {
  for (Bucket* bucket = home(hash_of(id));; ++bucket) {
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
  if (next_.buckets == 0) next_ = Array(grown(current_.buckets));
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
      const uint64_t hash = hash_of(bucket.ids[i]);
      const size_t old_home = current_.index_of(hash);
      if (old_home >= carried_ && old_home < end) {
        place(next_.home(hash), bucket.ids[i], bucket.rows[i]);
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
