#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <utility>

#include "framework/runtime/buffer.h"

namespace cleave {

// A worker's array, which a pserver in the same process may overwrite until it is recalled.
class LentBytes final : public DeferredBytes {
 public:
  // `owner` keeps the bytes alive for readers, also after the recall.
  LentBytes(std::span<std::byte> bytes, std::shared_ptr<const void> owner)
      : bytes_(bytes), owner_(std::move(owner)) {}

  const std::byte* host_copy() override { return bytes_.data(); }

  // Calls `write` with those of the bytes, unless they have been recalled; and says whether it did.
  template <typename Write>
  bool overwrite(size_t offset, size_t count, Write write) {
    const std::scoped_lock lock(mutex_);
    if (!recalled_) write(bytes_.subspan(offset, count));
    return !recalled_;
  }
  // Waits for a write that has begun.
  void recall() {
    const std::scoped_lock lock(mutex_);
    recalled_ = true;
  }

 private:
  std::span<std::byte> bytes_;
  std::shared_ptr<const void> owner_;
  std::mutex mutex_;
  bool recalled_ = false;
};

}  // namespace cleave
