#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "operators/cuda/memory_pool.h"
#include "operators/cuda/release.h"
#include "operators/cuda/status.h"

namespace cleave::cuda {

// Work on one GPU, in order, and the memory of its tensors. Uploads have a stream of their own, so
// that they overlap the kernels before them. One thread at a time queues work, with this GPU
// current; any thread can read or drop the tensors.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  explicit Queue(int gpu);

  [[nodiscard]] int gpu() const { return gpu_; }
  [[nodiscard]] cudaStream_t stream() const { return kernels_.get(); }

  // The elements are not initialised. A tensor without any has no memory, and a null address.
  Tensor make(DType dtype, const Shape& shape);
  // Moves the tensor here, unless it is here already, and returns its address.
  std::byte* place(Tensor& tensor);
  // The same for changing it, in memory that no other tensor shares.
  std::byte* own(Tensor& tensor);
  void copy(void* to, const void* from, size_t bytes) const;
  // Copies the tensor, from wherever it is, to that address on a GPU, and waits.
  void write(void* address, const Tensor& tensor);

  // The bytes of the tensor can be read without waiting once `finish_downloads` has returned.
  void start_download(const Tensor& tensor);
  void finish_downloads();
  void wait();

  [[nodiscard]] static bool is_on_host(const Tensor& tensor);
  // Spares a check, and so a wait, to whoever reads rows at these positions.
  static void note_positions(const Tensor& positions, int64_t rows);
  [[nodiscard]] static bool are_positions_within(const Tensor& positions, int64_t rows);

 private:
  class Block;
  template <auto kDestroy>
  struct Destroy {
    void operator()(auto* handle) const {
      release([handle] { kDestroy(handle); });
    }
  };
  using Stream = std::unique_ptr<CUstream_st, Destroy<cudaStreamDestroy>>;

  static Block* block_of(const Tensor& tensor);
  // A pinned copy, which the caller gives back.
  MemoryPool::Piece stage(const Tensor& tensor);
  Tensor upload(const Tensor& tensor);
  Tensor duplicate(const Tensor& tensor);
  // The number of the wait after which all that is queued now is done.
  [[nodiscard]] int64_t next_wait() const { return waits_begun_ + 1; }

  int gpu_;
  Stream kernels_;
  Stream uploads_;
  std::unique_ptr<CUevent_st, Destroy<cudaEventDestroy>> uploaded_;
  std::atomic<int64_t> waits_begun_ = 0;
  std::atomic<int64_t> waits_done_ = 0;
  int64_t downloads_done_after_ = 0;
  MemoryPool memory_{gpu_, MemoryPool::Kind::kDevice};
  MemoryPool pinned_{gpu_, MemoryPool::Kind::kPinned};
};

}  // namespace cleave::cuda
