#include "operators/cuda/blas.h"

#include <cublas_v2.h>

#include <mutex>
#include <utility>

#include "operators/cuda/release.h"

namespace cleave::cuda {
namespace {

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw DeviceError(fmt::format("cuBLAS failed, here or after an op shortly before: {}",
                                cublasGetStatusString(status)));
}

int narrow(int64_t length) {
  if (!std::in_range<int>(length))
    fail("a length of {} is too much for a product on a GPU", length);
  return static_cast<int>(length);
}

cublasComputeType_t compute_type(Precision precision) {
  if (precision == Precision::kTf32) return CUBLAS_COMPUTE_32F_FAST_TF32;
  return precision == Precision::kBfloat16 ? CUBLAS_COMPUTE_32F_FAST_16BF : CUBLAS_COMPUTE_32F;
}

// cuBLAS reads by columns, and so sees the transpose of a row-major matrix.
struct Operand {
  explicit Operand(const math::Matrix& matrix)
      : row_major(matrix.column_step == 1 && matrix.row_step >= matrix.columns),
        operation(row_major ? CUBLAS_OP_N : CUBLAS_OP_T),
        step(narrow(row_major ? matrix.row_step : matrix.column_step)) {}

  bool row_major;
  cublasOperation_t operation;
  int step;
};

}  // namespace

cublasContext* Blas::handle() {
  if (!handle_) {
    cublasHandle_t made = nullptr;
    check(cublasCreate(&made));
    handle_.reset(made, [gpu = queue_->gpu()](cublasHandle_t handle) {
      release([&] {
        try {
          const OnGpu on(gpu);  // cuBLAS expects the one that it was made on
          cublasDestroy(handle);
        } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): it went with the GPU.
        }
      });
    });
    static std::once_flag started;
    std::call_once(started, end_releases_at_exit);
    check(cublasSetStream(made, queue_->stream()));
  }
  return handle_.get();
}

void Blas::multiply(const math::Matrix& a, const math::Matrix& b, float* out, const Batch& batch) {
  const int64_t size = a.rows * b.columns;
  if (size * batch.count == 0) return;
  if (a.columns == 0) {
    cuda::check(cudaMemsetAsync(out, 0, size * batch.count * sizeof(float), queue_->stream()));
    return;
  }
  // (a b)' is b' a'.
  const Operand left(b);
  const Operand right(a);
  const float one = 1;
  const float zero = 0;
  check(cublasGemmStridedBatchedEx(
      handle(), left.operation, right.operation, narrow(b.columns), narrow(a.rows),
      narrow(a.columns), &one, b.data, CUDA_R_32F, left.step, batch.b_step, a.data, CUDA_R_32F,
      right.step, batch.a_step, &zero, out, CUDA_R_32F, narrow(b.columns), size,
      narrow(batch.count), compute_type(precision_), CUBLAS_GEMM_DEFAULT));
}

}  // namespace cleave::cuda
