#include "operators/cuda/status.h"

namespace cleave::cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw DeviceError(fmt::format("the GPU failed, here or in an op shortly before: {} ({})",
                                cudaGetErrorString(status), cudaGetErrorName(status)));
}

}  // namespace cleave::cuda
