#pragma once

#include <cstdint>
#include <cstring>

#include "framework/base/partial_lanes.h"
#include "framework/base/simd.h"
#include "operators/math/gemm.h"

// What the ways to multiply share. These run on one thread.
namespace cleave::math {

// The registers hold six rows of a panel.
constexpr int vectors_per_panel(int lanes) { return lanes == 16 ? 4 : 2; }
inline int64_t panel_width() { return int64_t{vector_lanes()} * vectors_per_panel(vector_lanes()); }

void multiply_dense(const Matrix& a, const Panels& b, const Result& out);

// Whether to leave out the zeros of `a`, as after a ReLU, would be quicker.
bool gains_by_skipping(const Matrix& a, int64_t columns);
// Gives the bits of multiply_dense if b is finite, but for the first columns only: returns how
// many.
int64_t multiply_skipping_zeros(const Matrix& a, const Panels& b, const Result& out);

// The size of the fewest, and then most even, pieces of at most `most`.
constexpr int64_t even_piece(int64_t total, int64_t most) {
  return ceil_div(total, ceil_div(total, most));
}

// For the terms from `first` up to `end` of each sum's `total`.
inline Result for_terms(Result out, int64_t first, int64_t end, int64_t total) {
  out.adds |= first > 0;
  if (end < total) out.epilogue = {};
  return out;
}

// Applies the epilogue to a tile of sums. for_each_sum(step) calls step(vector, row, piece), and
// load(vector, array, row, piece) reads that place of an array that is laid out as the result.
void finish(const Epilogue& epilogue, auto for_each_sum, auto load) {
  if (epilogue.bias != nullptr) {
    for_each_sum([&]<typename Vector>(Vector& sum, int /*row*/, int piece) {
      Vector bias;
      load(bias, epilogue.bias, 0, piece);
      sum += bias;
    });
  }
  if (epilogue.relu) {
    for_each_sum([]<typename Vector>(Vector& sum, int, int) { sum = sum < 0 ? Vector{} : sum; });
  }
  if (epilogue.gate != nullptr) {
    for_each_sum([&]<typename Vector>(Vector& sum, int row, int piece) {
      Vector gate;
      load(gate, epilogue.gate, row, piece);
      sum = gate > 0 ? sum : Vector{};
    });
  }
}

// The same for one vector, at that column of the epilogue's first row.
template <int N>
void finish(Lanes<N>& sums, const Epilogue& epilogue, int64_t column) {
  finish(
      epilogue, [&](auto step) { step(sums.v, 0, 0); },
      [=](auto& to, const float* from, int, int) { std::memcpy(&to, from + column, sizeof(to)); });
}

// The same for the start of a row of the result, in place.
inline void finish_row(const Result& out, int64_t count) {
  for_each_piece(count, [=](auto&& piece, int64_t at) {
    piece.load(out.data + at);
    finish(piece, out.epilogue, at);
    piece.store(out.data + at);
  });
}

}  // namespace cleave::math
