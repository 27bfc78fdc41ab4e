#pragma once

#include "operators/math/gemm.h"

namespace cleave::math {

// Does what `multiply` does, to the bit, but leaves out the zeros of `a`, as after a ReLU.
// Returns false, with `out` undefined, where that would be no quicker, or would hide a NaN.
bool multiply_skipping_zeros(const Matrix& a, const Matrix& b, float* out, Tensor& scratch,
                             const Epilogue& epilogue);

}  // namespace cleave::math
