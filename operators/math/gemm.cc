// Compiled with contraction, so that `sum += a * b` is one instruction.
//
// `b` is copied, some rows at a time, into panels that are a few vectors wide. A tile of the
// result, kTileRows by one panel, stays in registers while the panel streams past. `a` is read in
// place, unless it is transposed: then each of a tile's columns would be in another cache line.
// A few rows of `a` repay neither copy.
#include "operators/math/gemm.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "framework/base/simd.h"
#include "operators/math/gemm_panels.h"

namespace cleave::math {
namespace {

constexpr int kTileRows = 6;
constexpr int64_t kBlockRows = 16 * kTileRows;  // of `a`, which one panel serves before the next
constexpr int64_t kMaxDepth = 256;              // rows of `b` at a time
constexpr int64_t kMaxColumns = 512;  // columns of `b` at a time: both keep the panels in cache

bool is_low(const Matrix& a) { return a.rows <= 3 * kTileRows; }
bool is_packed(const Matrix& a) { return a.row_step == 1 && a.column_step != 1 && !is_low(a); }

int64_t block_size(const Matrix& a) {
  return is_packed(a) ? kBlockRows * std::min(a.columns, kMaxDepth) : 0;
}

struct Tile {
  const float* a;
  int64_t a_row_step;
  int64_t a_column_step;
  const float* panel;
  int64_t panel_step;
  int64_t depth;
  float* out;
  int64_t out_row_step;
  int64_t rows;
  bool adds;  // to what earlier rows of `b` gave
  Epilogue epilogue;
};

template <int N, int kRows, int kVectors>
void multiply_tile(const Tile& tile) {
  // Rows past the end repeat the last one, and are not stored.
  std::array<const float*, kRows> a;
  Lanes<N> sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    const int64_t own = std::min<int64_t>(row, tile.rows - 1);
    a[row] = tile.a + (own * tile.a_row_step);
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      sums[row][i].v = typename Lanes<N>::Vector{};
      if (tile.adds) sums[row][i].load(tile.out + (own * tile.out_row_step) + (i * N));
    }
  }
  const float* panel = tile.panel;
#pragma GCC unroll 4
  for (int64_t left = tile.depth, at = 0; left > 0;
       --left, panel += tile.panel_step, at += tile.a_column_step) {
    Lanes<N> b[kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) b[i].load(panel + (i * N));
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) sums[row][i].v += a[row][at] * b[i].v;
    }
  }
  const Epilogue epilogue = tile.epilogue;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    if (row >= tile.rows) break;
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      const int64_t position = (row * tile.out_row_step) + (i * N);
      Lanes<N> sum = sums[row][i];
      finish(sum, epilogue, position, int64_t{i} * N);
      sum.store(tile.out + position);
    }
  }
}

// Vectors are N floats wide, and the registers hold a tile of up to kMostVectors.
template <int N, int kMostVectors>
class Product {
 public:
  Product(const Matrix& a, const Matrix& b, float* out, float* scratch, const Epilogue& epilogue)
      : a_(a),
        b_(b),
        out_(out),
        block_(scratch),
        panels_(scratch + block_size(a)),
        epilogue_(epilogue) {}

  void run() {
    const int64_t depth = even_piece(b_.rows, kMaxDepth);
    const int64_t width = even_piece(ceil_div(b_.columns, N), kMaxColumns / N) * N;
    for (int64_t column = 0; column < b_.columns; column += width) {
      first_column_ = column;
      end_column_ = std::min(column + width, b_.columns);
      for (first_row_ = 0; first_row_ < b_.rows; first_row_ += depth) {
        depth_ = std::min(depth, b_.rows - first_row_);
        make_panels();
        for (int64_t row = 0; row < a_.rows; row += kBlockRows) multiply_block(row);
      }
    }
  }

 private:
  struct Panel {
    const float* data;
    int64_t step;
    int64_t first_column;
    int64_t columns;
    int64_t vectors;
  };

  // Even widths, because a narrow tile leaves the multipliers idle.
  void make_panels() {
    panel_count_ = 0;
    for (int64_t column = first_column_; column < end_column_;) {
      const int64_t vectors = even_piece(ceil_div(end_column_ - column, N), kMostVectors);
      const Matrix part =
          b_.part(first_row_, column, depth_, std::min(vectors * N, end_column_ - column));
      Panel& panel =
          plan_[panel_count_++] = {part.data, part.row_step, column, part.columns, vectors};
      if (!is_low(a_) || part.column_step != 1 || part.columns != vectors * N) {
        float* packed = panels_ + ((column - first_column_) * depth_);
        pack_panel<N>(part, packed);
        panel.data = packed;
        panel.step = vectors * N;
      }
      column += vectors * N;
    }
  }

  // Where the packed rows of a tile start.
  [[nodiscard]] float* packed_tile(int64_t row) const {
    return block_ + (row % kBlockRows * depth_);
  }

  void pack_block(int64_t first, int64_t end) const {
    const int64_t whole_end = end - ((end - first) % kTileRows);
    for (int64_t column = 0; column < depth_; ++column) {
      const float* from = a_.data + ((first_row_ + column) * a_.column_step);
      float* to = block_ + (column * kTileRows);
      for (int64_t row = first; row < whole_end; row += kTileRows, to += kTileRows * depth_) {
        std::memcpy(to, from + row, kTileRows * sizeof(float));
      }
      for (int64_t row = whole_end; row < end; ++row) *to++ = from[row];
    }
  }

  void multiply_block(int64_t first) const {
    const int64_t end = std::min(first + kBlockRows, a_.rows);
    if (is_packed(a_)) pack_block(first, end);
    for (int i = 0; i < panel_count_; ++i) {
      for (int64_t row = first; row < end; row += kTileRows) multiply_panel(row, plan_[i]);
    }
  }

  void multiply_panel(int64_t row, const Panel& panel) const {
    const int64_t position = (row * b_.columns) + panel.first_column;
    const bool last = first_row_ + depth_ == b_.rows;
    Tile tile{.a = a_.data + (row * a_.row_step) + (first_row_ * a_.column_step),
              .a_row_step = a_.row_step,
              .a_column_step = a_.column_step,
              .panel = panel.data,
              .panel_step = panel.step,
              .depth = depth_,
              .out = out_ + position,
              .out_row_step = b_.columns,
              .rows = std::min<int64_t>(kTileRows, a_.rows - row),
              .adds = first_row_ > 0,
              .epilogue = {}};
    if (is_packed(a_)) {
      tile.a = packed_tile(row);
      tile.a_column_step = kTileRows;
    }
    // A tile that ends within a vector is made in a buffer.
    const bool whole = panel.columns == panel.vectors * N;
    alignas(64) std::array<float, kTileRows * kMostVectors * N> buffer;
    if (!whole) {
      tile.out = buffer.data();
      tile.out_row_step = kMostVectors * N;
      for (int64_t i = 0; tile.adds && i < tile.rows; ++i) {
        float* to = tile.out + (i * tile.out_row_step);
        Lanes<N>{}.store(to + ((panel.vectors - 1) * N));
        copy_row(to, out_ + position + (i * b_.columns), panel.columns);
      }
    } else if (last) {
      tile.epilogue = epilogue_;
      if (epilogue_.bias != nullptr) tile.epilogue.bias += panel.first_column;
      if (epilogue_.gate != nullptr) tile.epilogue.gate += position;
    }
    multiply_tile_of<kMostVectors>(panel.vectors, tile);
    for (int64_t i = 0; !whole && i < tile.rows; ++i) {
      finish_row(tile.out + (i * tile.out_row_step), panel.columns, last ? epilogue_ : Epilogue(),
                 out_, position + (i * b_.columns), panel.first_column);
    }
  }

  template <int kVectors>
  static void multiply_tile_of(int64_t vectors, const Tile& tile) {
    if (vectors == kVectors) {
      tile.rows <= 4 ? multiply_tile<N, 4, kVectors>(tile)
                     : multiply_tile<N, kTileRows, kVectors>(tile);
    } else if constexpr (kVectors > 1) {
      multiply_tile_of<kVectors - 1>(vectors, tile);
    }
  }

  Matrix a_;
  Matrix b_;
  float* out_;
  float* block_;
  float* panels_;
  Epilogue epilogue_;
  // The part of `b` that the panels hold.
  int64_t first_row_ = 0;
  int64_t depth_ = 0;
  int64_t first_column_ = 0;
  int64_t end_column_ = 0;
  std::array<Panel, kMaxColumns / N / kMostVectors> plan_;
  int panel_count_ = 0;
};

float dot(const float* a, const float* b, int64_t length) {
  constexpr int kLanes = 8;
  Lanes<kLanes> sums{};
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) {
    Lanes<kLanes> left;
    Lanes<kLanes> right;
    left.load(a + i);
    right.load(b + i);
    sums.v += left.v * right.v;
  }
  const auto& v = sums.v;
  float sum = ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
  for (; i < length; ++i) sum += a[i] * b[i];
  return sum;
}

// A panel of one column would be nearly all padding.
void multiply_by_column(const Matrix& a, const float* column, float* out) {
  vectorized([=] {
    if (a.column_step == 1) {
      for (int64_t i = 0; i < a.rows; ++i)
        out[i] = dot(a.data + (i * a.row_step), column, a.columns);
      return;
    }
    std::fill_n(out, a.rows, 0.0F);
    for (int64_t k = 0; k < a.columns; ++k) {
      const float* from = a.data + (k * a.column_step);
      const float factor = column[k];
      for (int64_t i = 0; i < a.rows; ++i) out[i] += from[i] * factor;
    }
  });
}

}  // namespace

void multiply(const Matrix& a, const Matrix& b, float* out, Tensor& scratch,
              const Epilogue& epilogue) {
  const int64_t size = a.rows * b.columns;
  if (size == 0) return;
  if (b.rows == 0 || (b.columns == 1 && b.row_step == 1)) {
    if (b.rows == 0) {
      std::fill_n(out, size, 0.0F);
    } else {
      multiply_by_column(a, b.data, out);
    }
    if (epilogue.bias == nullptr && !epilogue.relu && epilogue.gate == nullptr) return;
    for (int64_t at = 0; at < size; at += b.columns) {
      finish_row(out + at, b.columns, epilogue, out, at, 0);
    }
    return;
  }
  if (multiply_skipping_zeros(a, b, out, scratch, epilogue)) return;
  const int64_t width = std::min(ceil_div(b.columns, 16) * 16, kMaxColumns);
  float* room =
      scratch.reset<float>({block_size(a) + (std::min(b.rows, kMaxDepth) * width)}).data();
  const Isa isa = cpu_isa();
  if (isa == Isa::kAvx512) {
    run_with_avx512([&] { Product<16, 4>(a, b, out, room, epilogue).run(); });
  } else if (isa == Isa::kAvx2) {
    run_with_avx2([&] { Product<8, 2>(a, b, out, room, epilogue).run(); });
  } else {
    Product<4, 2>(a, b, out, room, epilogue).run();
  }
}

}  // namespace cleave::math
