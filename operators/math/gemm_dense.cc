// Compiled with contraction, so that `sum += a * b` is one instruction.
//
// A tile of the result, some rows by one panel, stays in registers while the panel streams past.
// `a` is read in place, unless each of a tile's columns would be in another cache line.
#include <algorithm>
#include <cstring>

#include "framework/runtime/tensor.h"
#include "operators/math/gemm_panels.h"

namespace cleave::math {
namespace {

constexpr int kTileRows = 6;
constexpr int kTallRows = 8;                    // where six would leave the multipliers idle
constexpr int64_t kBlockRows = 16 * kTileRows;  // of `a`, which one panel serves before the next
constexpr int64_t kMaxDepth = 256;              // rows of `b` at a time

// Some rows of `a` by one panel.
struct Sweep {
  Matrix a;
  bool is_packed;  // then each tile's elements are together
  const float* panel;
  int64_t panel_step;
  int last_lanes;  // that count, of the last vector
  Result out;
};

// Each stage tests its condition once, since with few terms the tests would cost as much as they.
template <int N, int kRows, int kVectors, bool kIsWhole>
void multiply_tile(const Sweep& sweep, const float* a, const Result& out) {
  using Vector = typename Lanes<N>::Vector;
  Lanes<N> sums[kRows][kVectors];
  const auto for_each_sum = [&](auto step) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) step(sums[row][i].v, row, i);
    }
  };
  const auto load = [&](Vector& to, const float* row, int i) {
    Lanes<N> lanes;
    kIsWhole || i + 1 < kVectors ? lanes.load(row + (i * N))
                                 : load_first(lanes, row + (i * N), sweep.last_lanes);
    to = lanes.v;
  };

  if (out.adds) {
    for_each_sum(
        [&](Vector& sum, int row, int i) { load(sum, out.data + (row * out.row_step), i); });
  } else {
    for_each_sum([](Vector& sum, int, int) { sum = Vector{}; });
  }
  const float* panel = sweep.panel;
  int64_t left = sweep.a.columns;
  do {
    Lanes<N> b[kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) b[i].load(panel + (i * N));
    for_each_sum([&](Vector& sum, int row, int i) { sum += a[row * sweep.a.row_step] * b[i].v; });
    panel += sweep.panel_step;
    a += sweep.a.column_step;
  } while (--left > 0);
  finish(out.epilogue, for_each_sum, [&](Vector& to, const float* from, int row, int i) {
    load(to, from + (row * out.row_step), i);
  });
  for_each_sum([&](const Vector& sum, int row, int i) {
    float* to = out.data + (row * out.row_step) + (i * N);
    kIsWhole || i + 1 < kVectors ? Lanes<N>{sum}.store(to)
                                 : store_first(Lanes<N>{sum}, to, sweep.last_lanes);
  });
}

// Takes as many tiles as fit from the rows at `first`, and returns where they end. Each is a
// function of its own, which has the registers to itself.
template <int N, int kRows, int kVectors, bool kIsWhole>
int64_t multiply_tiles(const Sweep& given, int64_t first) {
  const int64_t end = first + ((given.a.rows - first) / kRows * kRows);
  if (end == first) return end;
  with_lanes<N>([&given, first, end] {
    const Sweep sweep = given;
    for (int64_t row = first; row < end; row += kRows) {
      const int64_t within = sweep.is_packed ? row % kTileRows : row;
      const float* a = sweep.a.at(within, 0) + ((row - within) * sweep.a.columns);
      multiply_tile<N, kRows, kVectors, kIsWhole>(sweep, a, sweep.out.at(row, 0));
    }
  });
  return end;
}

template <int N, bool kIsWhole, int kVectors = vectors_per_panel(N)>
void run_sweep(const Sweep& sweep, int64_t vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return run_sweep<N, kIsWhole, kVectors - 1>(sweep, vectors);
  }
  int64_t done = 0;
  if constexpr (2 * kVectors <= vectors_per_panel(N)) {
    if (!sweep.is_packed) done = multiply_tiles<N, kTallRows, kVectors, kIsWhole>(sweep, done);
  }
  done = multiply_tiles<N, kTileRows, kVectors, kIsWhole>(sweep, done);
  done = multiply_tiles<N, 4, kVectors, kIsWhole>(sweep, done);
  done = multiply_tiles<N, 2, kVectors, kIsWhole>(sweep, done);
  multiply_tiles<N, 1, kVectors, kIsWhole>(sweep, done);
}

// Of a transposed matrix.
Matrix pack_tiles(const Matrix& a, Tensor& room) {
  float* const block = room.reset<float>({kBlockRows, a.columns}).data();
  const int64_t whole_end = a.rows - (a.rows % kTileRows);
  for (int64_t column = 0; column < a.columns; ++column) {
    const float* from = a.at(0, column);
    float* to = block + (column * kTileRows);
    for (int64_t row = 0; row < whole_end; row += kTileRows, to += kTileRows * a.columns) {
      std::memcpy(to, from + row, kTileRows * sizeof(float));
    }
    for (int64_t row = whole_end; row < a.rows; ++row) *to++ = from[row];
  }
  return {block, a.rows, a.columns, 1, kTileRows};
}

template <int N>
void multiply_with(const Matrix& a, const Panels& b, const Result& out) {
  constexpr int64_t kWidth = int64_t{N} * vectors_per_panel(N);
  const bool packs =
      a.row_step == 1 && a.column_step > 64 && a.rows > kTileRows && b.columns > kWidth;
  const int64_t most_depth = b.rows <= kMaxDepth ? kMaxDepth : even_piece(b.rows, kMaxDepth);
  Tensor room;
  for (int64_t top = 0; top < b.rows; top += most_depth) {
    const int64_t depth = std::min(most_depth, b.rows - top);
    const Result sums = for_terms(out, top, top + depth, b.rows);
    for (int64_t row = 0; row < a.rows; row += kBlockRows) {
      Matrix block = a.part(row, top, std::min(kBlockRows, a.rows - row), depth);
      if (packs) block = pack_tiles(block, room);
      const float* panel = b.data + (top * b.row_step);
      for (int64_t column = 0; column < b.columns; column += kWidth, panel += b.panel_step) {
        const int64_t width = std::min(kWidth, b.columns - column);
        const auto last_lanes = static_cast<int>(((width - 1) % N) + 1);
        const Sweep sweep{block, packs, panel, b.row_step, last_lanes, sums.at(row, column)};
        // With AVX-512, a mask costs nothing.
        if (N != 16 && last_lanes == N) {
          run_sweep<N, N != 16>(sweep, ceil_div(width, N));
        } else {
          run_sweep<N, false>(sweep, ceil_div(width, N));
        }
      }
    }
  }
}

}  // namespace

void multiply_dense(const Matrix& a, const Panels& b, const Result& out) {
  by_lanes([&](auto lanes) { multiply_with<lanes>(a, b, out); });
}

}  // namespace cleave::math
