// Compiled with contraction, so that `sum += a * b` is one instruction.
//
// `b` is copied, some rows at a time, into panels that are a few vectors wide. A tile of the
// result, kTileRows by one panel, stays in registers while the panel streams past. `a` is read in
// place, unless it is transposed: then each of a tile's columns would be in another cache line.
#include "operators/math/gemm.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "framework/base/simd.h"
#include "operators/rows.h"

namespace cleave::math {
namespace {

constexpr int kTileRows = 6;
constexpr int64_t kBlockRows = 16 * kTileRows;  // of `a`, which one panel serves before the next
constexpr int64_t kMaxDepth = 256;              // rows of `b` at a time
constexpr int64_t kMaxColumns = 512;  // columns of `b` at a time: both keep the panels in cache

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The size of the fewest, and then most even, pieces of at most `most`.
constexpr int64_t even_piece(int64_t total, int64_t most) {
  return ceil_div(total, ceil_div(total, most));
}

bool is_packed(const Matrix& a) { return a.row_step == 1 && a.column_step != 1; }

int64_t block_size(const Matrix& a) {
  return is_packed(a) ? kBlockRows * std::min(a.columns, kMaxDepth) : 0;
}

void finish(float* out, int64_t position, int64_t column, const Epilogue& epilogue) {
  float& value = out[position];
  if (epilogue.bias != nullptr) value += epilogue.bias[column];
  if (epilogue.relu && value < 0) value = 0;
  if (epilogue.gate != nullptr) value = epilogue.gate[position] > 0 ? value : 0;
}

struct Tile {
  const float* a;
  int64_t a_row_step;
  int64_t a_column_step;
  const float* panel;
  int64_t depth;
  float* out;
  int64_t out_row_step;
  int64_t rows;
  bool adds;  // to what earlier rows of `b` gave
  Epilogue epilogue;
};

template <int N, int kVectors>
void multiply_tile(const Tile& tile) {
  using Vector = typename Lanes<N>::Vector;
  // Rows past the end repeat the last one, and are not stored.
  std::array<const float*, kTileRows> a;
  Lanes<N> sums[kTileRows][kVectors];
#pragma GCC unroll 8
  for (int row = 0; row < kTileRows; ++row) {
    const int64_t own = std::min<int64_t>(row, tile.rows - 1);
    a[row] = tile.a + (own * tile.a_row_step);
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      sums[row][i].v = Vector{};
      if (tile.adds) sums[row][i].load(tile.out + (own * tile.out_row_step) + (i * N));
    }
  }
  const float* panel = tile.panel;
  const float* const end = panel + (tile.depth * kVectors * N);
#pragma GCC unroll 4
  for (int64_t at = 0; panel != end; panel += kVectors * N, at += tile.a_column_step) {
    Lanes<N> b[kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) b[i].load(panel + (i * N));
#pragma GCC unroll 8
    for (int row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) sums[row][i].v += a[row][at] * b[i].v;
    }
  }
  const Epilogue epilogue = tile.epilogue;
#pragma GCC unroll 8
  for (int row = 0; row < kTileRows; ++row) {
    if (row >= tile.rows) break;
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      const int64_t position = (row * tile.out_row_step) + (i * N);
      Lanes<N> sum = sums[row][i];
      if (epilogue.bias != nullptr) sum.add(epilogue.bias + (i * N));
      if (epilogue.relu) sum.v = sum.v < 0 ? Vector{} : sum.v;
      if (epilogue.gate != nullptr) {
        Lanes<N> gate;
        gate.load(epilogue.gate + position);
        sum.v = gate.v > 0 ? sum.v : Vector{};
      }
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
        plan_panels();
        for (int i = 0; i < panel_count_; ++i) pack(plan_[i]);
        for (int64_t row = 0; row < a_.rows; row += kBlockRows) multiply_block(row);
      }
    }
  }

 private:
  struct Panel {
    float* data;
    int64_t first_column;
    int64_t columns;
    int64_t vectors;
  };

  // Even widths, because a narrow tile leaves the multipliers idle.
  void plan_panels() {
    panel_count_ = 0;
    for (int64_t column = first_column_; column < end_column_;) {
      const int64_t vectors = even_piece(ceil_div(end_column_ - column, N), kMostVectors);
      plan_[panel_count_++] = {panels_ + ((column - first_column_) * depth_), column,
                               std::min(vectors * N, end_column_ - column), vectors};
      column += vectors * N;
    }
  }

  void pack(const Panel& panel) const {
    const int64_t width = panel.vectors * N;
    const float* from =
        b_.data + (first_row_ * b_.row_step) + (panel.first_column * b_.column_step);
    for (int64_t row = 0; row < depth_; ++row, from += b_.row_step) {
      float* to = panel.data + (row * width);
      Lanes<N>{}.store(to + width - N);
      if (b_.column_step == 1) {
        copy_row(to, from, panel.columns);
      } else {
        for (int64_t i = 0; i < panel.columns; ++i) to[i] = from[i * b_.column_step];
      }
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
      const int64_t start = position + (i * b_.columns);
      copy_row(out_ + start, tile.out + (i * tile.out_row_step), panel.columns);
      for (int64_t j = 0; last && j < panel.columns; ++j) {
        finish(out_, start + j, panel.first_column + j, epilogue_);
      }
    }
  }

  template <int kVectors>
  static void multiply_tile_of(int64_t vectors, const Tile& tile) {
    if (vectors == kVectors) {
      multiply_tile<N, kVectors>(tile);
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
  if (b.rows == 0 || b.columns == 1) {
    if (b.rows == 0) {
      std::fill_n(out, size, 0.0F);
    } else {
      multiply_by_column(a, b.data, out);
    }
    for (int64_t i = 0; i < size; ++i) finish(out, i, b.columns == 1 ? 0 : i % b.columns, epilogue);
    return;
  }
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
