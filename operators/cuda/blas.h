#pragma once

#include <cstdint>
#include <memory>

#include "framework/runtime/cuda_library.h"
#include "operators/cuda/queue.h"
#include "operators/math/gemm.h"

struct cublasContext;  // NOLINT(readability-identifier-naming)

namespace cleave::cuda {

// Matrix products on one queue. With one handle for each stream, cuBLAS repeats its bits.
class Blas {
 public:
  Blas(const Queue& queue, Precision precision) : queue_(&queue), precision_(precision) {}

  // So many products, one after another in `out`, of matrices that start these steps apart.
  struct Batch {
    int64_t count;
    int64_t a_step;
    int64_t b_step;
  };
  void multiply(const math::Matrix& a, const math::Matrix& b, float* out,
                const Batch& batch = {1, 0, 0});

 private:
  cublasContext* handle();

  const Queue* queue_;
  Precision precision_;
  std::shared_ptr<cublasContext> handle_;
};

}  // namespace cleave::cuda
