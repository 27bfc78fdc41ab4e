#include "rpc/transport/segments.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>

#include "framework/base/error.h"

namespace cleave {
namespace {

constexpr size_t kFlagBytes = 64;
constexpr size_t kSmallestSegment = size_t{64} << 10U;
// Of one pool. Only the pages that have been written to take memory.
constexpr size_t kMostPoolBytes = size_t{512} << 20U;
constexpr std::chrono::seconds kKeptIdle{10};

}  // namespace

Segment::Segment(const Socket& memory) {
  struct stat status{};
  const int seals = ::fcntl(memory.descriptor(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(memory.descriptor(), &status) != 0 ||
      std::cmp_less(status.st_size, kFlagBytes)) {
    fail("there is no sealed shared memory");
  }
  size_ = status.st_size;
  void* start = ::mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, memory.descriptor(), 0);
  if (start == MAP_FAILED) fail("cannot map {} bytes of shared memory", size_);
  start_ = static_cast<std::byte*>(start);
}

Segment::~Segment() { ::munmap(start_, size_); }

std::span<std::byte> Segment::bytes() const { return {start_ + kFlagBytes, size_ - kFlagBytes}; }

std::atomic_ref<uint32_t> Segment::in_use() const {
  return std::atomic_ref(*reinterpret_cast<uint32_t*>(start_));
}

// Of those that fit it takes the smallest and oldest, so that few are used, and those stay in
// cache.
SegmentPool::Taken SegmentPool::take(size_t bytes) {
  Taken taken;
  size_t total = 0;
  for (const auto& [number, entry] : entries_) {
    const std::span<std::byte> space = entry.segment->bytes();
    total += space.size();
    if (space.size() < bytes || (taken.number != 0 && space.size() >= taken.bytes.size())) continue;
    if (entry.segment->in_use().load(std::memory_order_acquire) == 0) taken = {number, space};
  }
  if (taken.number == 0) {
    const size_t size = kFlagBytes + std::bit_ceil(std::max(bytes, kSmallestSegment));
    if (entries_.size() == kMostSegments || total + size > kMostPoolBytes) return {};
    Socket memory(::memfd_create("cleave", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (::ftruncate(memory.descriptor(), static_cast<off_t>(size)) != 0 ||
        ::fcntl(memory.descriptor(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
      return {};
    }
    auto segment = std::make_unique<Segment>(memory);
    taken = {++last_number_, segment->bytes(), std::move(memory)};
    entries_[taken.number].segment = std::move(segment);
  }
  Entry& entry = entries_.at(taken.number);
  entry.taken_at = Clock::now();
  entry.segment->in_use().store(1, std::memory_order_relaxed);
  return taken;
}

// The receiver may still hold its arrays, and then keeps its own mapping for as long.
uint32_t SegmentPool::retire() {
  const auto idle = std::ranges::find_if(
      entries_,
      [since = Clock::now() - kKeptIdle](const auto& one) { return one.second.taken_at < since; });
  return idle == entries_.end() ? 0 : entries_.extract(idle).key();
}

}  // namespace cleave
