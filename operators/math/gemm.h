#pragma once

#include <cstdint>

#include "framework/runtime/tensor.h"

namespace cleave::math {

// A row-major matrix, or its transpose.
struct Matrix {
  const float* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_step = columns;
  int64_t column_step = 1;

  [[nodiscard]] Matrix transposed(bool yes = true) const {
    return yes ? Matrix{data, columns, rows, column_step, row_step} : *this;
  }
  [[nodiscard]] const float* at(int64_t row, int64_t column) const {
    return data + (row * row_step) + (column * column_step);
  }
  [[nodiscard]] Matrix part(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {at(row, column), height, width, row_step, column_step};
  }
};

// What is done to a product, in this order, while it is still in registers.
struct Epilogue {
  const float* bias = nullptr;  // added to each row
  bool relu = false;
  const float* gate = nullptr;  // of the product's shape: the result is 0 where this is not above 0
};

// out = a b, row-major. Each element is summed in an order that depends only on the instruction set
// and the shape of b, so a sample's result does not depend on the rest of its batch.
// `scratch` is working memory that is worth keeping.
void multiply(const Matrix& a, const Matrix& b, float* out, Tensor& scratch,
              const Epilogue& epilogue = {});

}  // namespace cleave::math
