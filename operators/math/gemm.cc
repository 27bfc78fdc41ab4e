// Chooses how to multiply, and deals the work to the threads.
#include "operators/math/gemm.h"

#include <algorithm>

#include "framework/base/thread_pool.h"
#include "framework/runtime/tensor.h"
#include "operators/math/gemm_panels.h"

namespace cleave::math {
namespace {

constexpr int64_t kLeastProducts = 1 << 19;  // multiplications that repay a thread's part
constexpr int64_t kMostPacked = 1 << 19;     // floats of `b` at a time
constexpr int64_t kSmall = 4096;             // floats that stay in the nearest cache in any layout
constexpr int64_t kFewRows = 18;             // of `a`, which do not repay a copy of `b`
constexpr int64_t kRowsTogether = 24;        // whole tiles of every height
constexpr int64_t kColumnsTogether = 128;    // whole panels of every width

// A panel of one column would be nearly all padding.
void multiply_by_column(const Matrix& a, const float* column, const Result& out) {
  vectorized([=] {
    for (int64_t row = 0; row < a.rows; ++row) {
      const Result sum = out.at(row, 0);
      const float product = dot(a.at(row, 0), column, a.columns);
      *sum.data = out.adds ? *sum.data + product : product;
      finish_row(sum, 1);
    }
  });
}

void multiply_by_nothing(int64_t rows, int64_t columns, const Result& out) {
  for (int64_t row = 0; row < rows; ++row) {
    if (!out.adds) zero_row(out.at(row, 0).data, columns);
    finish_row(out.at(row, 0), columns);
  }
}

void multiply_part(const Matrix& a, const Panels& b, const Result& out, bool skips) {
  const int64_t done = skips ? multiply_skipping_zeros(a, b, out) : 0;
  if (done == 0) return multiply_dense(a, b, out);
  if (done < b.columns)
    multiply_dense(a, b.part(0, done, b.rows, b.columns - done), out.at(0, done));
}

}  // namespace

void multiply(const Matrix& a, const Panels& b, const Result& out) {
  if (a.rows == 0) return;
  const bool skips = b.is_finite && gains_by_skipping(a, b.columns);
  const int64_t shares = a.rows * b.rows * b.columns / kLeastProducts;
  if (shares < 2 || parallel_threads() == 1) return multiply_part(a, b, out, skips);

  const int64_t wanted = std::min<int64_t>(shares, int64_t{4} * parallel_threads());
  const int64_t down = std::min(wanted, ceil_div(a.rows, kRowsTogether));
  const int64_t height = round_up(ceil_div(a.rows, down), kRowsTogether);
  const int64_t width = round_up(ceil_div(b.columns, wanted / down), kColumnsTogether);
  const int64_t across = ceil_div(b.columns, width);
  parallel_for(ceil_div(a.rows, height) * across, [&](int64_t part, int /*slot*/) {
    const int64_t row = part / across * height;
    const int64_t column = part % across * width;
    multiply_part(a.part(row, 0, std::min(height, a.rows - row), a.columns),
                  b.part(0, column, b.rows, std::min(width, b.columns - column)),
                  out.at(row, column), skips);
  });
}

void multiply(const Matrix& a, const Matrix& b, const Result& out) {
  if (a.rows == 0 || b.columns == 0) return;
  if (b.rows == 0) return multiply_by_nothing(a.rows, b.columns, out);
  if (b.columns == 1 && b.row_step == 1) {
    if (a.column_step == 1) return multiply_by_column(a, b.data, out);
    if (out.row_step == 1 && out.epilogue.bias == nullptr && a.rows > 1) {
      return multiply(b.transposed(), a.transposed(), out);
    }
  }
  if (b.column_step == 1 && b.columns % vector_lanes() == 0 &&
      (a.rows <= kFewRows || b.row_step <= panel_width() || b.rows * b.row_step <= kSmall)) {
    return multiply(a, Panels{b.data, b.rows, b.columns, b.row_step, panel_width(), false}, out);
  }
  // Each thread then packs a band that stays in its cache.
  if (constexpr int64_t kBand = 2 * kColumnsTogether; b.columns >= 4 * std::max(kBand, a.rows)) {
    return parallel_for(ceil_div(b.columns, kBand), [&](int64_t band, int /*slot*/) {
      const int64_t column = band * kBand;
      // A last band of one column would be summed in another order.
      const int64_t end = b.columns - column <= kBand + 1 ? b.columns : column + kBand;
      if (end - column > 1) multiply(a, b.part(0, column, b.rows, end - column), out.at(0, column));
    });
  }
  const int64_t most = even_piece(b.rows, std::max<int64_t>(kMostPacked / b.columns, 256));
  Tensor room(DType::kFloat32, {Panels::size_of(most, b.columns)});
  for (int64_t top = 0; top < b.rows; top += most) {
    const int64_t depth = std::min(most, b.rows - top);
    multiply(a.part(0, top, a.rows, depth),
             Panels::pack(b.part(top, 0, depth, b.columns), room.write<float>().data()),
             for_terms(out, top, top + depth, b.rows));
  }
}

}  // namespace cleave::math
