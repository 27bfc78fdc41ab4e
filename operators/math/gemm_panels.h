#pragma once

#include <cstdint>

#include "framework/base/rows.h"
#include "operators/math/gemm.h"

// What the two ways to multiply share. Both read `b` in panels that are a few vectors wide.
namespace cleave::math {

// Does what `multiply` does, to the bit, but leaves out the zeros of `a`, as after a ReLU.
// Returns false, with `out` undefined, where that would be no quicker, or would hide a NaN.
bool multiply_skipping_zeros(const Matrix& a, const Matrix& b, float* out, Tensor& scratch,
                             const Epilogue& epilogue);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The size of the fewest, and then most even, pieces of at most `most`.
constexpr int64_t even_piece(int64_t total, int64_t most) {
  return ceil_div(total, ceil_div(total, most));
}

// Copies `b`, with zeros that fill each row up to a whole number of vectors of N floats.
template <int N>
void pack_panel(const Matrix& b, float* panel) {
  const int64_t width = ceil_div(b.columns, N) * N;
  const float* from = b.data;
  for (int64_t row = 0; row < b.rows; ++row, from += b.row_step, panel += width) {
    Lanes<N>{}.store(panel + width - N);
    if (b.column_step == 1) {
      copy_row(panel, from, b.columns);
    } else {
      for (int64_t i = 0; i < b.columns; ++i) panel[i] = from[i * b.column_step];
    }
  }
}

// Applies the epilogue to the sums for `position` of the product, which is in that column.
template <int N>
void finish(Lanes<N>& sums, const Epilogue& epilogue, int64_t position, int64_t column) {
  using Vector = typename Lanes<N>::Vector;
  if (epilogue.bias != nullptr) sums.add(epilogue.bias + column);
  if (epilogue.relu) sums.v = sums.v < 0 ? Vector{} : sums.v;
  if (epilogue.gate != nullptr) {
    Lanes<N> gate;
    gate.load(epilogue.gate + position);
    sums.v = gate.v > 0 ? sums.v : Vector{};
  }
}

// The same for `count` sums of one row, which go to their place in `out`.
inline void finish_row(const float* sums, int64_t count, const Epilogue& epilogue, float* out,
                       int64_t position, int64_t column) {
  for_each_piece(count, [=](auto&& piece, int64_t at) {
    piece.load(sums + at);
    finish(piece, epilogue, position + at, column + at);
    piece.store(out + position + at);
  });
}

}  // namespace cleave::math
