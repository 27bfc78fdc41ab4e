#pragma once

#include <cstdint>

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

// The right side of a product as the kernels read it: in panels that are a few vectors wide.
struct Panels {
  // The floats that a matrix takes in this form, on any CPU.
  static int64_t size_of(int64_t rows, int64_t columns);
  static Panels pack(const Matrix& b, float* room);
  // What `pack` has left there.
  static Panels packed(const float* room, int64_t rows, int64_t columns);

  // From a column that starts a panel.
  [[nodiscard]] Panels part(int64_t row, int64_t column, int64_t height, int64_t width) const;

  const float* data;
  int64_t rows;
  int64_t columns;
  int64_t row_step;
  int64_t panel_step;
  bool is_finite;  // false if that is not known
};

// What is done to a product, in this order, while it is still in registers.
struct Epilogue {
  const float* bias = nullptr;  // added to each row
  bool relu = false;
  const float* gate = nullptr;  // laid out as the result, which is 0 where this is not above 0
};

// Where a product goes.
struct Result {
  float* data;
  int64_t row_step;
  Epilogue epilogue = {};
  bool adds = false;  // to what is there

  [[nodiscard]] Result at(int64_t row, int64_t column) const {
    Result part = *this;
    part.data += (row * row_step) + column;
    if (epilogue.bias != nullptr) part.epilogue.bias += column;
    if (epilogue.gate != nullptr) part.epilogue.gate += (row * row_step) + column;
    return part;
  }
};

// out = a b, on the threads that parallel_for has. Each element is summed in an order that depends
// only on the instruction set and the shape of b. So neither the threads nor the rest of its batch
// change a sample's result.
void multiply(const Matrix& a, const Matrix& b, const Result& out);
void multiply(const Matrix& a, const Panels& b, const Result& out);

}  // namespace cleave::math
