#include <algorithm>
#include <array>
#include <atomic>

#include "framework/base/magnitude.h"
#include "framework/base/thread_pool.h"
#include "operators/math/gemm_panels.h"

namespace cleave::math {
namespace {

constexpr int64_t kWidestPanel = 64;
constexpr int64_t kHeader = 16;  // a cache line, whose first float is 1 if the rest are finite
constexpr int kSquare = 8;

void transpose(std::array<Lanes<kSquare>, kSquare>& rows) {
  std::array<Lanes<kSquare>, kSquare> mixed;
  for (int i = 0; i < kSquare; i += 2) {
    mixed[i].v = __builtin_shufflevector(rows[i].v, rows[i + 1].v, 0, 8, 1, 9, 4, 12, 5, 13);
    mixed[i + 1].v = __builtin_shufflevector(rows[i].v, rows[i + 1].v, 2, 10, 3, 11, 6, 14, 7, 15);
  }
  std::array<Lanes<kSquare>, kSquare> halves;
  for (int i = 0; i < kSquare; i += 2) {
    const int from = (i & 4) + (i / 2 % 2);
    const auto& [a, b] = std::tie(mixed[from].v, mixed[from + 2].v);
    halves[i].v = __builtin_shufflevector(a, b, 0, 1, 8, 9, 4, 5, 12, 13);
    halves[i + 1].v = __builtin_shufflevector(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
  }
  for (int i = 0; i < 4; ++i) {
    rows[i].v = __builtin_shufflevector(halves[i].v, halves[i + 4].v, 0, 1, 2, 3, 8, 9, 10, 11);
    rows[i + 4].v =
        __builtin_shufflevector(halves[i].v, halves[i + 4].v, 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

// Of a transposed matrix with kSquare rows or more. Columns past the end repeat the last.
void turn_panel(const Matrix& b, float* panel, int64_t step, int64_t width) {
  for (int64_t column = 0; column < width; column += kSquare) {
    for (int64_t next = 0; next < b.rows; next += kSquare) {
      const int64_t row = std::min(next, b.rows - kSquare);
      std::array<Lanes<kSquare>, kSquare> square;
      for (int i = 0; i < kSquare; ++i)
        square[i].load(b.at(row, std::min(column + i, b.columns - 1)));
      transpose(square);
      for (int i = 0; i < kSquare; ++i) square[i].store(panel + ((row + i) * step) + column);
    }
  }
}

// Fills each row up to `width`, with values that are finite if its own are.
template <int N>
void pack_panel(const Matrix& b, float* panel, int64_t step, int64_t width) {
  if (b.column_step == 1) {
    const auto last_lanes = static_cast<int>(b.columns - (width - N));
    for (int64_t row = 0; row < b.rows; ++row, panel += step) {
      for (int64_t at = 0; at < width; at += N) {
        Lanes<N> lanes;
        at + N <= b.columns ? lanes.load(b.at(row, at))
                            : load_first(lanes, b.at(row, at), last_lanes);
        lanes.store(panel + at);
      }
    }
  } else if (b.row_step == 1 && b.rows >= kSquare && N >= kSquare) {
    turn_panel(b, panel, step, width);
  } else {
    for (int64_t row = 0; row < b.rows; ++row, panel += step) {
      Lanes<N>{}.store(panel + width - N);
      for (int64_t i = 0; i < b.columns; ++i) panel[i] = *b.at(row, i);
    }
  }
}

Panels layout_of(const float* room, int64_t rows, int64_t columns) {
  const int64_t step = std::min(panel_width(), round_up(columns, vector_lanes()));
  return {room + kHeader, rows, columns, step, rows * step, false};
}

}  // namespace

int64_t Panels::size_of(int64_t rows, int64_t columns) {
  return kHeader + (rows * round_up(columns, columns > kWidestPanel ? kWidestPanel : 16));
}

Panels Panels::pack(const Matrix& b, float* room) {
  constexpr int64_t kLeastShare = 1 << 14;
  constexpr int64_t kRowsAtOnce = 64;  // which are then still in cache to be checked
  const Panels panels = layout_of(room, b.rows, b.columns);
  const int64_t width = panel_width();
  // Only whole panels are multiplied with zeros left out.
  const bool checks = b.columns >= 2 * width;
  std::atomic<bool> finite = checks;
  parallel_ranges(b.rows, kLeastShare / b.columns, [&](int64_t first, int64_t end) {
    const int64_t most = even_piece(end - first, kRowsAtOnce);
    for (int64_t top = first; top < end; top += most) {
      for (int64_t column = 0; column < b.columns; column += width) {
        const Matrix part =
            b.part(top, column, std::min(most, end - top), std::min(width, b.columns - column));
        float* to = room + (panels.part(top, column, 0, 0).data - room);
        by_lanes([&](auto lanes) {
          with_lanes<lanes>([=, step = panels.row_step] {
            pack_panel<lanes>(part, to, step, round_up(part.columns, lanes));
          });
        });
        if (checks && part.columns == width && !all_finite(std::span(to, part.rows * width))) {
          finite = false;
        }
      }
    }
  });
  room[0] = finite ? 1 : 0;
  return packed(room, b.rows, b.columns);
}

Panels Panels::packed(const float* room, int64_t rows, int64_t columns) {
  Panels panels = layout_of(room, rows, columns);
  panels.is_finite = room[0] == 1;
  return panels;
}

Panels Panels::part(int64_t row, int64_t column, int64_t height, int64_t width) const {
  const float* start = data + (row * row_step) + (column / panel_width() * panel_step);
  return {start, height, width, row_step, panel_step, is_finite};
}

}  // namespace cleave::math
