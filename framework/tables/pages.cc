#include "framework/tables/pages.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "framework/base/error.h"
#include "framework/base/rows.h"

namespace cleave {
namespace {

constexpr std::align_val_t kCacheLine{64};
constexpr int64_t kHugePage = int64_t{2} << 20U;
constexpr int64_t kAnyPage = int64_t{64} << 10U;  // no system's small pages are larger
constexpr size_t kSmallestMapped = kAnyPage;

// Maps more than is needed, and trims that to start on a multiple of `page`.
std::byte* map_pages(size_t bytes, int64_t page) {
  void* mapped = ::mmap(nullptr, bytes + page, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<intptr_t>(mapped);
  const size_t skipped = page - (address % page);
  std::byte* start = static_cast<std::byte*>(mapped) + skipped;
  ::munmap(mapped, skipped);
  if (std::cmp_less(skipped, page)) ::munmap(start + bytes, page - skipped);
  ::madvise(start, bytes, page == kHugePage ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return start;
}

}  // namespace

Pages::Pages(size_t bytes, PageSize page_size) : size_(bytes) {
  if (bytes >= kSmallestMapped) {
    const int64_t page = bytes >= static_cast<size_t>(page_size) ? kHugePage : kAnyPage;
    size_ = round_up(static_cast<int64_t>(bytes), page);
    data_ = map_pages(size_, page);
  } else if (void* memory = operator new(size_, kCacheLine, std::nothrow)) {
    data_ = static_cast<std::byte*>(std::memset(memory, 0, size_));
  }
  if (data_ == nullptr) fail("out of memory: could not allocate {} bytes", bytes);
}

Pages::~Pages() {
  if (size_ < kSmallestMapped) {
    operator delete(data_, kCacheLine);
  } else if (released_ < size_) {
    ::munmap(data_ + released_, size_ - released_);
  }
}

void Pages::release_front(size_t bytes) {
  const size_t end = bytes / kHugePage * kHugePage;
  if (end <= released_) return;
  ::munmap(data_ + released_, end - released_);
  released_ = end;
}

void Pages::release_from(size_t first) {
  const size_t start = round_up(static_cast<int64_t>(first), kAnyPage);
  if (size_ >= kSmallestMapped && start < size_)
    ::madvise(data_ + start, size_ - start, MADV_DONTNEED);
}

}  // namespace cleave
