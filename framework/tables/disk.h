#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "framework/tables/pages.h"

struct io_context;

namespace cleave {

// Scratch space in a folder, which is gone with the process however that ends. It bypasses the page
// cache, which would count against a container's memory. Thread-safe.
class Disk {
 public:
  static constexpr size_t kBlockBytes = 4096;

  // Offset, address and size are multiples of kBlockBytes.
  struct Transfer {
    int64_t offset;
    std::span<std::byte> bytes;
  };

  // Makes the folder if it is missing. Throws if it cannot be used.
  explicit Disk(std::filesystem::path folder);
  Disk(const Disk&) = delete;
  Disk& operator=(const Disk&) = delete;
  ~Disk();

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  // Memory for transfers. It is kept for the next caller, since malloc would fragment.
  std::shared_ptr<std::byte> borrow(size_t bytes);
  // Gives the offset of so many bytes.
  int64_t allocate(size_t bytes);
  void release(int64_t offset, size_t bytes);
  // These have many under way at once, and move all the bytes or throw.
  void read(std::span<const Transfer> transfers) { move(transfers, false); }
  void write(std::span<const Transfer> transfers) { move(transfers, true); }

 private:
  io_context* take_context();
  void move(std::span<const Transfer> transfers, bool writes);
  [[noreturn]] void fail_to(const char* action, int error) const;

  std::filesystem::path folder_;
  int descriptor_ = -1;
  std::mutex mutex_;
  std::vector<io_context*> idle_contexts_;  // each thread under way has one
  std::condition_variable has_idle_context_;
  std::multimap<size_t, Pages> idle_memory_;  // by size
  int64_t end_ = 0;
  std::map<size_t, std::vector<int64_t>> released_;  // by size
};

}  // namespace cleave
