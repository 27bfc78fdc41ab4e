#include "tests/cuda/emulator/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>

namespace cleave::emulator {
namespace {

constexpr size_t kArenaBytes = size_t{64} << 30U;  // never reused
constexpr size_t kPage = 4096;
constexpr uint32_t kGarbage = 0x7FC0BEEF;  // NaN, or a huge integer

size_t whole_pages(size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

}  // namespace

Memory::Memory()
    : arena_(static_cast<std::byte*>(mmap(nullptr, kArenaBytes, PROT_NONE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {}

void* Memory::allocate(int owner, size_t bytes) {
  const size_t room = whole_pages(bytes + 1);
  std::byte* address = arena_ + used_;
  if (owner == kPinned) {
    address = static_cast<std::byte*>(std::malloc(room));
  } else {
    used_ += room;
    bytes_on_gpus_ += bytes;
    mprotect(address, room, PROT_READ | PROT_WRITE);
  }
  std::fill_n(reinterpret_cast<uint32_t*>(address), room / sizeof(uint32_t), kGarbage);
  if (owner != kPinned) mprotect(address, room, PROT_NONE);
  allocations_[address] = {owner, bytes};
  return address;
}

void Memory::free(void* address) {
  const auto [owner, bytes] = allocations_.at(static_cast<std::byte*>(address));
  allocations_.erase(static_cast<std::byte*>(address));
  if (owner == kPinned) {
    std::free(address);
  } else {
    bytes_on_gpus_ -= bytes;
    madvise(address, whole_pages(bytes + 1), MADV_DONTNEED);
  }
}

int Memory::owner_of(const void* address, size_t bytes) const {
  const auto* first = static_cast<const std::byte*>(address);
  auto at = allocations_.upper_bound(first);
  if (at == allocations_.begin()) return kNowhere;
  --at;
  const size_t offset = first - at->first;
  const auto [owner, size] = at->second;
  return offset <= size && bytes <= size - offset ? owner : kNowhere;
}

bool Memory::is_on_host(const void* address) const {
  const auto* byte = static_cast<const std::byte*>(address);
  // Below this, a number is likelier than an address.
  if (reinterpret_cast<uintptr_t>(address) < (uintptr_t{1} << 40U)) return false;
  if (byte >= arena_ && byte < arena_ + kArenaBytes) return false;
  unsigned char resident = 0;
  const std::byte* page = byte - (reinterpret_cast<uintptr_t>(address) % kPage);
  return mincore(const_cast<std::byte*>(page), 1, &resident) == 0;
}

void Memory::set_open(bool open) const {
  mprotect(arena_, used_, open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

}  // namespace cleave::emulator
