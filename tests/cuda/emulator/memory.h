#pragma once

#include <cstddef>
#include <map>

namespace cleave::emulator {

// The memory of all emulated GPUs, and what is pinned on the host. Not thread-safe.
class Memory {
 public:
  static constexpr int kPinned = -1;
  static constexpr int kNowhere = -2;

  Memory();

  // The owner is a GPU, or kPinned.
  void* allocate(int owner, size_t bytes);
  void free(void* address);
  [[nodiscard]] size_t bytes_on_gpus() const { return bytes_on_gpus_; }

  // Of the one allocation that holds all these bytes.
  [[nodiscard]] int owner_of(const void* address, size_t bytes) const;
  [[nodiscard]] bool is_on_host(const void* address) const;

  // The GPUs' memory can be touched only while it is open.
  void set_open(bool open) const;

 private:
  struct Allocation {
    int owner;
    size_t bytes;
  };

  std::byte* arena_;
  size_t used_ = 0;
  size_t bytes_on_gpus_ = 0;
  std::map<const std::byte*, Allocation> allocations_;
};

}  // namespace cleave::emulator
