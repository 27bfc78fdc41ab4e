#pragma once

#include <cuda_runtime_api.h>

#include <utility>

#include "tests/cuda/emulator/emulator.h"

// What nvcc adds to C++. One emulated thread runs at a time.
// NOLINTBEGIN(readability-identifier-naming)
inline dim3 gridDim;
inline dim3 blockDim;
inline dim3 blockIdx;
inline dim3 threadIdx;

template <typename T>
T atomicAdd(T* address, T amount) {
  return std::exchange(*address, *address + amount);
}
inline int atomicOr(int* address, int bits) { return std::exchange(*address, *address | bits); }

template <typename Count, typename Body>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Count, Body),
                               Count count, Body body) {
  if (config->gridDim.x == 0 || config->blockDim.x > 1024) return cudaErrorInvalidConfiguration;
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&body);
#endif
  return cleave::emulator::launch(config->stream, std::as_bytes(std::span(&body, 1)),
                                  [=, shape = *config] {
                                    gridDim = shape.gridDim;
                                    blockDim = shape.blockDim;
                                    for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) {
                                      for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;)
                                        kernel(count, body);
                                    }
                                  });
}
// NOLINTEND(readability-identifier-naming)
