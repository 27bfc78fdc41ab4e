#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "framework/base/copy.h"
#include "framework/runtime/tensor.h"

namespace cleave {

// A tensor's bytes, left in the transport's own buffers for a reader that passes over them once.
class ScatteredBytes final : public DeferredBytes {
 public:
  void append(std::span<const std::byte> run, std::shared_ptr<const void> owner);

  const std::byte* host_copy() override;
  [[nodiscard]] std::span<const std::byte> run_from(size_t offset) const;

 private:
  struct Run {
    size_t end;  // among all the bytes
    std::span<const std::byte> bytes;
    std::shared_ptr<const void> owner;
  };

  std::vector<Run> runs_;
  std::once_flag joining_;
  Buffer joined_;
};

// These read any tensor, and do not join one that is scattered.
// At least one of its bytes from the offset on: as many as lie together, at any alignment.
std::span<const std::byte> run_from(const Tensor& tensor, size_t offset);
void copy_bytes(const Tensor& tensor, size_t offset, std::span<std::byte> to,
                Stores stores = Stores::kCached);

}  // namespace cleave
