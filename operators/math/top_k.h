#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <span>

#include "framework/runtime/tensor.h"
#include "operators/math/gemm.h"

namespace cleave::math {

// Both are [queries, k], with the best first. Where too few items are left, the place is -1.
struct TopK {
  Tensor places;
  Tensor scores;
};

// For each query, the k items of highest dot product with it, but for those that `left_out` gives
// for it. Of equal scores the earlier is higher, and NaN is never chosen. It runs on the threads
// that parallel_for has, and holds only a few scores at a time.
TopK top_k(const Matrix& queries, const Matrix& items, int64_t k,
           absl::FunctionRef<std::span<const int64_t>(int64_t query)> left_out);

}  // namespace cleave::math
