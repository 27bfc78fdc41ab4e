#include "framework/tables/pages.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "framework/base/error.h"

namespace cleave {
namespace {

constexpr std::align_val_t kCacheLine{64};
constexpr size_t kHugePage = size_t{2} << 20U;
constexpr size_t kSmallestMapped = kHugePage / 2;

constexpr size_t round_up(size_t bytes) { return (bytes + kHugePage - 1) / kHugePage * kHugePage; }

// Maps more than is needed, and trims that to start on a huge page.
std::byte* map_huge_pages(size_t bytes) {
  void* mapped = ::mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t skipped = round_up(address) - address;
  std::byte* start = static_cast<std::byte*>(mapped) + skipped;
  if (skipped > 0) ::munmap(mapped, skipped);
  ::munmap(start + bytes, kHugePage - skipped);
  ::madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

}  // namespace

Pages::Pages(size_t bytes) : size_(bytes < kSmallestMapped ? bytes : round_up(bytes)) {
  if (size_ >= kSmallestMapped) {
    data_ = map_huge_pages(size_);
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

}  // namespace cleave
