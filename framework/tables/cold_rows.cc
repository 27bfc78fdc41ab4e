#include "framework/tables/cold_rows.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/base/rows.h"
#include "framework/base/simd.h"

namespace cleave {
namespace {

// With more, a search for a new id would too often match a wrong tag.
constexpr int64_t kBucketRows = 2048;
constexpr size_t kBufferBytes = size_t{1} << 20U;
constexpr size_t kLeastBucketPages = 16;
constexpr size_t kBytesPerBucket = 72;  // in the map

uint16_t tag_of(uint64_t key) { return std::max<uint16_t>(key, 1); }

// A page starts with this. The offset tells a page that went to the wrong place.
uint64_t checksum_of(const std::byte* page, size_t bytes, int64_t offset) {
  return hash_bytes(
      {reinterpret_cast<const char*>(page) + sizeof(uint64_t), bytes - sizeof(uint64_t)}, offset);
}

}  // namespace

// Collects pages, so that many writes are under way at once.
class ColdRows::Writer {
 public:
  explicit Writer(const ColdRows& rows)
      : rows_(&rows),
        capacity_(std::max(kBufferBytes, rows.bucket_bytes())),
        buffer_(rows.disk_->borrow(capacity_)) {}

  // They start on the bucket's next page.
  void append(Bucket& bucket, std::span<const Keyed> rows) {
    const size_t page_rows = rows_->page_rows_;
    const size_t page_bytes = rows_->page_bytes_;
    const size_t pages = (rows.size() + page_rows - 1) / page_rows;
    if (pages == 0) return;
    if (used_ + (pages * page_bytes) > capacity_) flush();
    const std::span<std::byte> bytes(buffer_.get() + used_, pages * page_bytes);
    const size_t first = bucket.tags.size();
    const auto offset = bucket.offset + static_cast<int64_t>(first / page_rows * page_bytes);
    bucket.tags.reserve(first + (pages * page_rows));
    bucket.tags.resize(first + (pages * page_rows));
    std::ranges::fill(bytes, std::byte{0});
    for (size_t i = 0; i < rows.size(); ++i) {
      bucket.tags[first + i] = tag_of(rows[i].key);
      std::memcpy(&bytes[(i / page_rows * page_bytes) + sizeof(uint64_t) +
                         (i % page_rows * rows_->row_bytes_)],
                  rows[i].row, rows_->row_bytes_);
    }
    for (size_t at = 0; at < bytes.size(); at += page_bytes) {
      const uint64_t sum = checksum_of(&bytes[at], page_bytes, offset + static_cast<int64_t>(at));
      std::memcpy(&bytes[at], &sum, sizeof(sum));
    }
    transfers_.push_back({offset, bytes});
    used_ += bytes.size();
  }

  void flush() {
    rows_->disk_->write(std::exchange(transfers_, {}));
    used_ = 0;
  }

 private:
  const ColdRows* rows_;
  size_t capacity_;
  std::shared_ptr<std::byte> buffer_;
  size_t used_ = 0;
  std::vector<Disk::Transfer> transfers_;
};

void ColdRows::Place::remove() const {
  *tag = 0;
  --rows->size_;
}

ColdRows::ColdRows(const RowLayout& layout, Disk& disk)
    : layout_(&layout),
      disk_(&disk),
      row_bytes_(layout.floats * sizeof(float)),
      page_bytes_(round_up(static_cast<int64_t>(row_bytes_ + sizeof(uint64_t)), Disk::kBlockBytes)),
      page_rows_((page_bytes_ - sizeof(uint64_t)) / row_bytes_),
      bucket_pages_(
          std::max(kLeastBucketPages,
                   std::min<size_t>(ceil_div(kBucketRows, static_cast<int64_t>(page_rows_)),
                                    kBufferBytes / page_bytes_))) {}

ColdRows::~ColdRows() {
  for (const auto& [first, bucket] : buckets_) disk_->release(bucket.offset, bucket_bytes());
}

ColdRows::Place ColdRows::place_of(Bucket& bucket, size_t position) {
  return {this, bucket.offset + static_cast<int64_t>(position / page_rows_ * page_bytes_),
          position % page_rows_, &bucket.tags[position]};
}

const float* ColdRows::row_at(const std::byte* page, size_t within) const {
  return reinterpret_cast<const float*>(page + sizeof(uint64_t) + (within * row_bytes_));
}

void ColdRows::check(const std::byte* page, int64_t offset) const {
  const uint64_t sum = checksum_of(page, page_bytes_, offset);
  if (std::memcmp(page, &sum, sizeof(sum)) == 0) return;
  fail("the disk of the spill folder {} has damaged rows of '{}': a checksum does not match",
       disk_->folder().string(), layout_->name);
}

void ColdRows::add_places(int64_t id, std::vector<Place>& places) {
  if (size_ == 0) return;
  constexpr size_t kRun = 128;
  const uint64_t key = mix_bits(id);
  Bucket& bucket = std::prev(buckets_.upper_bound(key))->second;
  vectorized([&, tag = tag_of(key), tags = std::span(bucket.tags)] {
    for (size_t first = 0; first < tags.size(); first += kRun) {
      const size_t end = std::min(first + kRun, tags.size());
      uint16_t matches = 0;
      for (size_t i = first; i < end; ++i) matches += tags[i] == tag ? 1 : 0;
      for (size_t i = first; matches > 0; ++i) {
        if (tags[i] != tag) continue;
        places.push_back(place_of(bucket, i));
        --matches;
      }
    }
  });
}

void ColdRows::read(std::span<const Place> places, Visit visit) {
  if (places.empty()) return;
  const ColdRows& any = *places[0].rows;
  const size_t most = std::clamp<size_t>(kBufferBytes / any.page_bytes_, 1, places.size());
  const auto buffer = any.disk_->borrow(most * any.page_bytes_);
  std::vector<Disk::Transfer> pages;
  for (; !places.empty(); places = places.subspan(pages.size())) {
    pages.resize(std::min(most, places.size()));
    for (size_t i = 0; i < pages.size(); ++i) {
      pages[i] = {places[i].page, {buffer.get() + (i * any.page_bytes_), any.page_bytes_}};
    }
    any.disk_->read(pages);
    for (size_t i = 0; i < pages.size(); ++i) {
      any.check(pages[i].bytes.data(), pages[i].offset);
      visit(any.row_at(pages[i].bytes.data(), places[i].within), places[i]);
    }
  }
}

void ColdRows::read_bucket(Bucket& bucket, std::byte* pages, Visit visit) {
  if (bucket.tags.empty()) return;
  const Disk::Transfer whole{bucket.offset, {pages, bucket.tags.size() / page_rows_ * page_bytes_}};
  disk_->read({&whole, 1});
  for (size_t position = 0; position < bucket.tags.size(); ++position) {
    const Place place = place_of(bucket, position);
    const std::byte* page = pages + (place.page - bucket.offset);
    if (place.within == 0) check(page, place.page);
    if (*place.tag != 0) visit(row_at(page, place.within), place);
  }
}

void ColdRows::for_each(uint64_t first, uint64_t last, Visit visit) {
  if (size_ == 0) return;
  const auto pages = disk_->borrow(bucket_bytes());
  for (auto at = std::prev(buckets_.upper_bound(first)); at != buckets_.end() && at->first <= last;
       ++at) {
    read_bucket(at->second, pages.get(), visit);
  }
}

void ColdRows::deal(uint64_t first, std::span<const Keyed> rows, Writer& writer, Buckets& changed) {
  const size_t most = bucket_pages_ * page_rows_ * 7 / 10;
  for (size_t parts = 1 + (rows.size() / most); parts > 0; --parts) {
    Bucket& bucket = changed[first] = {.offset = disk_->allocate(bucket_bytes())};
    const size_t count = rows.size() / parts;
    writer.append(bucket, rows.first(count));
    rows = rows.subspan(count);
    if (!rows.empty()) first = rows[0].key;
  }
}

// It writes only to pages that are not in use, and changes its tags once all writes are done.
void ColdRows::put(std::span<const float* const> rows, int64_t step) {
  if (rows.empty()) return;
  const auto keyed = [&](const float* row) { return Keyed{mix_bits(layout_->stamp(row).id), row}; };
  std::vector<Keyed> sorted(rows.size());
  std::ranges::transform(rows, sorted.begin(), keyed);
  std::ranges::sort(sorted, {}, &Keyed::key);
  Writer writer(*this);
  Buckets changed;
  std::span<const Keyed> left = sorted;
  if (buckets_.empty()) deal(0, std::exchange(left, {}), writer, changed);
  const auto pages = disk_->borrow(bucket_bytes());
  while (!left.empty()) {
    const auto next = buckets_.upper_bound(left[0].key);
    auto& [first, bucket] = *std::prev(next);
    const auto end = next == buckets_.end()
                         ? left.end()
                         : std::ranges::lower_bound(left, next->first, {}, &Keyed::key);
    const std::span<const Keyed> added(left.begin(), end);
    left = left.subspan(added.size());
    if (bucket.tags.size() + added.size() <= bucket_pages_ * page_rows_) {
      writer.append(changed[first] = bucket, added);
      continue;
    }
    std::vector<Keyed> all(added.begin(), added.end());
    read_bucket(bucket, pages.get(), [&](const float* row, const Place&) {
      if (layout_->is_live(row, step)) all.push_back(keyed(row));
    });
    std::ranges::sort(all, {}, &Keyed::key);
    deal(first, all, writer, changed);
  }
  writer.flush();
  commit(std::move(changed));
}

void ColdRows::commit(Buckets changed) {
  const auto rows_in = [](const Bucket& bucket) {
    return bucket.tags.size() - std::ranges::count(bucket.tags, 0);
  };
  for (auto& [first, bucket] : changed) {
    const auto [at, is_new] = buckets_.try_emplace(first);
    Bucket& old = at->second;
    if (!is_new && old.offset != bucket.offset) disk_->release(old.offset, bucket_bytes());
    size_ += rows_in(bucket) - rows_in(old);
    memory_bytes_ += ((bucket.tags.size() - old.tags.size()) * sizeof(uint16_t)) +
                     (is_new ? kBytesPerBucket : 0);
    old = std::move(bucket);
  }
}

}  // namespace cleave
