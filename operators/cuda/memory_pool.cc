#include "operators/cuda/memory_pool.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <set>

#include "operators/cuda/release.h"
#include "operators/cuda/status.h"

namespace cleave::cuda {
namespace {

// Four classes to each doubling waste under a quarter.
size_t round_up(size_t bytes) {
  const size_t step = std::max<size_t>(512, std::bit_floor(bytes) / 4);
  return (bytes + step - 1) / step * step;
}

struct Pools {
  std::mutex mutex;
  std::set<MemoryPool*> all;
};

// Never destroyed, because tensors may be released while the process exits.
Pools& pools() {
  static auto* const pools = new Pools;
  return *pools;
}

}  // namespace

MemoryPool::MemoryPool(int gpu, Kind kind)
    : gpu_(gpu), kind_(kind), is_exact_(std::getenv("CLEAVE_CUDA_EXACT_MEMORY") != nullptr) {
  const std::scoped_lock lock(pools().mutex);
  pools().all.insert(this);
}

MemoryPool::~MemoryPool() {
  const std::scoped_lock lock(pools().mutex);
  pools().all.erase(this);
  free_all();
}

MemoryPool::Piece MemoryPool::take(size_t bytes, int64_t wait) {
  if (is_exact_) free_all();
  const size_t capacity = is_exact_ ? bytes : round_up(bytes);
  {
    // The one released last, which leaves the long idle ones to those who need them.
    const std::scoped_lock lock(mutex_);
    std::deque<Released>& kept = released_[capacity];
    const auto idle = std::find_if(kept.rbegin(), kept.rend(),
                                   [&](const Released& each) { return each.idle_after <= wait; });
    if (idle != kept.rend()) {
      const Piece piece{idle->data, capacity};
      kept.erase(std::next(idle).base());
      return piece;
    }
  }
  void* data = nullptr;
  const auto allocate = [&] {
    return kind_ == Kind::kDevice ? cudaMalloc(&data, capacity) : cudaMallocHost(&data, capacity);
  };
  cudaError_t status = allocate();
  if (status == cudaErrorMemoryAllocation) {
    free_all_on_this_gpu();
    status = allocate();
    cudaGetLastError();  // or CUB would take it for its own
  }
  if (status == cudaErrorMemoryAllocation) {
    throw DeviceError(fmt::format("out of {} memory: could not allocate {} bytes",
                                  kind_ == Kind::kDevice ? "GPU" : "pinned", bytes));
  }
  check(status);
  return {static_cast<std::byte*>(data), capacity};
}

void MemoryPool::give_back(Piece piece, int64_t idle_after) {
  if (piece.data == nullptr) return;
  const std::scoped_lock lock(mutex_);
  released_[piece.capacity].push_back({piece.data, idle_after});
}

// Both calls wait for the GPU. If they fail, it has already failed.
void MemoryPool::free_all() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [capacity, pieces] : released_) {
    for (const Released& piece : pieces) {
      release([&] { kind_ == Kind::kDevice ? cudaFree(piece.data) : cudaFreeHost(piece.data); });
    }
  }
  released_.clear();
}

void MemoryPool::free_all_on_this_gpu() const {
  const std::scoped_lock lock(pools().mutex);
  for (MemoryPool* pool : pools().all) {
    if (pool->gpu_ == gpu_ && pool->kind_ == kind_) pool->free_all();
  }
}

}  // namespace cleave::cuda
