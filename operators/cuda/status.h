#pragma once

#include <cuda_runtime.h>

#include "framework/runtime/device.h"

namespace cleave::cuda {

// Throws DeviceError. Kernels run behind the host, so their failure shows in some later call.
void check(cudaError_t status);

// Makes a GPU the thread's current one. Other libraries rely on theirs being put back.
class OnGpu {
 public:
  explicit OnGpu(int gpu) : gpu_(gpu) {
    check(cudaGetDevice(&before_));
    if (before_ != gpu_) check(cudaSetDevice(gpu_));
  }
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu() {
    // CUB would take an error that is left standing for its own.
    if (before_ != gpu_ && cudaSetDevice(before_) != cudaSuccess) cudaGetLastError();
  }

 private:
  int gpu_;
  int before_ = 0;
};

}  // namespace cleave::cuda
