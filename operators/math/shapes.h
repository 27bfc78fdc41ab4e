#pragma once

#include "operators/math/gemm.h"
#include "operators/math/operands.h"

// What the kernels of an op, on whichever device, work out from its inputs' shapes.
namespace cleave::math {

// The results of reduce_sum and of pad.
Shape summed_shape(const Value& x, const Attrs& attrs, bool keepdims);
Shape padded_shape(const Value& x, const Attrs& attrs);

// Matrices in the last two axes of a shape.
struct Stack {
  Stack(const Shape& shape, bool transposed)
      : leading(subshape(shape, 0, shape.rank() - 2)),
        first(Matrix{.rows = shape[shape.rank() - 2], .columns = shape.back()}.transposed(
            transposed)) {}

  [[nodiscard]] Matrix at(const float* data, int64_t index) const {
    Matrix matrix = first;
    matrix.data = data + (index * first.rows * first.columns);
    return matrix;
  }

  Shape leading;
  Matrix first;
};

}  // namespace cleave::math
