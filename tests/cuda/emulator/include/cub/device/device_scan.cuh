#pragma once

#include <numeric>

#include "tests/cuda/emulator/emulator.h"

namespace cub {

struct DeviceScan {
  template <typename T>
  static cudaError_t InclusiveSum(void* room, size_t& bytes, const T* in, T* out, int count,
                                  cudaStream_t stream) {
    using cleave::emulator::is_allocated;
    bytes = 1000;
    if (room == nullptr) return cudaSuccess;
    if (!is_allocated(stream, room, bytes) || !is_allocated(stream, in, count * sizeof(T)) ||
        !is_allocated(stream, out, count * sizeof(T))) {
      return cudaErrorInvalidValue;
    }
    return cleave::emulator::launch(stream, {}, [=] { std::inclusive_scan(in, in + count, out); });
  }
};

}  // namespace cub
