#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "framework/base/host_device.h"
#include "operators/cuda/queue.h"

namespace cleave::cuda {

template <typename Body>
__global__ void run_each(int64_t count, Body body) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x; i < count; i += threads)
    body(i);
}

// Queues body(i) for each i below the count, in no order. No two calls may write to one place.
template <typename Body>
void for_each(const Queue& queue, int64_t count, Body body) {
  constexpr int64_t kThreads = 256;
  constexpr int64_t kMostBlocks = 1 << 16;
  if (count == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(std::min((count + kThreads - 1) / kThreads, kMostBlocks));
  config.blockDim = dim3(kThreads);
  config.stream = queue.stream();
  check(cudaLaunchKernelEx(&config, run_each<Body>, count, body));
}

template <typename T>
T* place(Queue& queue, Tensor& tensor) {
  return reinterpret_cast<T*>(queue.place(tensor));
}

// Working memory. It can be dropped as soon as the kernels that use it are queued.
template <typename T>
class Array {
 public:
  Array(Queue& queue, int64_t count)
      : tensor_(queue.make(DType::kByte, {count, sizeof(T)})), data_(place<T>(queue, tensor_)) {}
  Array(Queue& queue, std::span<const T> elements)
      : tensor_(Tensor::of_bytes(
            {reinterpret_cast<const char*>(elements.data()), elements.size_bytes()})),
        data_(place<T>(queue, tensor_)) {}

  [[nodiscard]] T* data() const { return data_; }
  // Waits for the GPU.
  [[nodiscard]] T first() const { return *reinterpret_cast<const T*>(tensor_.bytes().data()); }

 private:
  Tensor tensor_;
  T* data_;
};

template <typename T>
T* clear(const Queue& queue, T* data, int64_t count) {
  if (count > 0) check(cudaMemsetAsync(data, 0, count * sizeof(T), queue.stream()));
  return data;
}

// What kernels raise for the host to see.
class Flag {
 public:
  explicit Flag(Queue& queue) : value_(queue, 1) { clear(queue, value_.data(), 1); }

  [[nodiscard]] int* address() const { return value_.data(); }
  __device__ static void raise(int* address) { atomicOr(address, 1); }
  // Waits for the GPU.
  [[nodiscard]] bool is_raised() const { return value_.first() != 0; }

 private:
  Array<int> value_;
};

// How many of the rising elements are at most the value.
template <typename T>
__device__ int64_t count_at_most(const T* elements, int64_t size, T value) {
  int64_t low = 0;
  while (low < size) {
    const int64_t middle = (low + size) / 2;
    if (value < elements[middle]) {
      size = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

}  // namespace cleave::cuda
