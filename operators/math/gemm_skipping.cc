// Compiled with contraction, so that `sum += a * b` is one instruction.
//
// Rows have their zeros in different places, so a tile is one row of `a` by one wide panel of `b`.
// Every multiplication then needs a load, which is quick only from the nearest cache: so the panel
// is taken in slabs that fit there, and each slab serves a block of rows before the next.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>

#include "framework/base/magnitude.h"
#include "framework/base/simd.h"
#include "operators/math/gemm_panels.h"

namespace cleave::math {
namespace {

using Mask = uint64_t;  // which elements of a row, within a slab, are not zero
constexpr int64_t kSlab = 64;
constexpr int64_t kMaxDepth = 8 * kSlab;  // rows of `b` at a time
constexpr int64_t kBlockRows = 128;
constexpr int64_t kMaxWidth = 128;  // of a panel
constexpr int64_t kTurned = 8;      // rows of a transposed `a` that are copied side by side

// Judges by a few short runs of elements that lie together.
bool is_mostly_zeros(const Matrix& a) {
  constexpr int64_t kRuns = 16;
  constexpr int64_t kRun = 32;
  const Matrix stored = a.transposed(a.column_step != 1);
  int64_t zeros = 0;
  for (int64_t run = 0; run < kRuns; ++run) {
    const float* from = stored.at(run * stored.rows / kRuns, run * (stored.columns - kRun) / kRuns);
    zeros += std::count(from, from + kRun, 0.0F);
  }
  return zeros >= kRuns * kRun * 2 / 5;
}

Mask mask_of(const float* from, int64_t count) {
  const auto half = [](const float* first, uint32_t length) {
    uint32_t bits = 0;
#pragma GCC unroll 1  // keeps the loop for the vectorizer
    for (uint32_t i = 0; i < length; ++i) bits |= static_cast<uint32_t>(first[i] != 0) << i;
    return Mask{bits};
  };
  if (count == kSlab) return half(from, 32) | (half(from + 32, 32) << 32U);
  if (count <= 32) return half(from, count);
  return half(from, 32) | (half(from + 32, count - 32) << 32U);
}

// Some columns of `a`, and where their zeros are.
class MaskedRows {
 public:
  static int64_t floats_needed(const Matrix& a) {
    const int64_t slabs = ceil_div(std::min(a.columns, kMaxDepth), kSlab);
    return padded_rows(a) * slabs * (2 + (a.column_step == 1 ? 0 : kSlab));
  }

  MaskedRows(const Matrix& a, float* room)
      : a_(a), masks_(reinterpret_cast<Mask*>(room)), copy_(room + (2 * padded_rows(a) * slabs())) {
    if (a.column_step != 1) {
      for (int64_t slab = 0; slab < slabs(); ++slab) turn(slab);
      return;
    }
    for (int64_t row = 0; row < a.rows; ++row) {
      for (int64_t slab = 0; slab < slabs(); ++slab) {
        masks(slab)[row] = mask_of(a.at(row, slab * kSlab), length(slab));
      }
    }
  }

  [[nodiscard]] int64_t slabs() const { return ceil_div(a_.columns, kSlab); }
  [[nodiscard]] Mask* masks(int64_t slab) const { return masks_ + (slab * padded_rows(a_)); }
  [[nodiscard]] int64_t step() const { return a_.column_step == 1 ? 1 : kTurned; }
  [[nodiscard]] const float* elements(int64_t slab, int64_t row) const {
    return a_.column_step == 1 ? a_.at(row, slab * kSlab) : copied(slab, row);
  }

 private:
  static int64_t padded_rows(const Matrix& a) { return ceil_div(a.rows, kTurned) * kTurned; }

  [[nodiscard]] int64_t length(int64_t slab) const {
    return std::min(kSlab, a_.columns - (slab * kSlab));
  }
  [[nodiscard]] float* copied(int64_t slab, int64_t row) const {
    const int64_t within = row & (kTurned - 1);
    return copy_ + (((slab * padded_rows(a_)) + row - within) * kSlab) + within;
  }

  // In place, each element of a row would be in another cache line.
  void turn(int64_t slab) const {
    for (int64_t row = 0; row < a_.rows; row += kTurned) {
      const int64_t count = std::min(kTurned, a_.rows - row);
      using Bits [[gnu::vector_size(kTurned * sizeof(uint32_t))]] = uint32_t;
      Bits halves[2]{};
      for (int64_t half = 0; half < 2; ++half) {
        Bits bit = Bits{} + 1;
        for (int64_t k = 32 * half; k < std::min(32 * (half + 1), length(slab)); ++k, bit += bit) {
          const float* from = a_.at(row, (slab * kSlab) + k);
          Lanes<kTurned> lanes{};
          if (count == kTurned) {
            lanes.load(from);
          } else {
            std::memcpy(&lanes, from, count * sizeof(float));
          }
          lanes.store(copied(slab, row) + (k * kTurned));
          halves[half] |= lanes.v != 0 ? bit : Bits{};
        }
      }
      for (int64_t i = 0; i < kTurned; ++i) {
        masks(slab)[row + i] = halves[0][i] | (Mask{halves[1][i]} << 32U);
      }
    }
  }

  Matrix a_;
  Mask* masks_;
  float* copy_;
};

// Adds one slab's terms to the sums of the rows from `first` up to `end`.
template <int N, int kVectors>
void add_slab(const MaskedRows& a, int64_t slab, int64_t first, int64_t end, const float* panel,
              float* block) {
  constexpr int64_t kWidth = int64_t{kVectors} * N;
  const Mask* masks = a.masks(slab);
  const int64_t step = a.step();
  panel += slab * kSlab * kWidth;
  for (int64_t row = first; row < end; ++row, block += kWidth) {
    const float* factors = a.elements(slab, row);
    const float* later = a.elements(slab, std::min(row + 2, end - 1));
    for (int line = 0; line < kSlab; line += 16) __builtin_prefetch(later + line);
    Lanes<N> sums[kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) sums[i].load(block + (i * N));
    for (Mask left = masks[row]; left != 0; left &= left - 1) {
      const int64_t k = std::countr_zero(left);
      const float factor = factors[k * step];
      const float* terms = panel + (k * kWidth);
#pragma GCC unroll 16
      for (int i = 0; i < kVectors; ++i) {
        Lanes<N> b;
        b.load(terms + (i * N));
        sums[i].v += factor * b.v;
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) sums[i].store(block + (i * N));
  }
}

template <int N, int kVectors>
void add_slab_of(int64_t vectors, const auto&... arguments) {
  if (vectors == kVectors) {
    add_slab<N, kVectors>(arguments...);
  } else if constexpr (kVectors > 1) {
    add_slab_of<N, kVectors - 1>(vectors, arguments...);
  }
}

// Vectors are N floats wide, and a panel has up to kMostVectors.
template <int N, int kMostVectors>
bool multiply_panels(const Matrix& a, const Matrix& b, float* out, float* room,
                     const Epilogue& epilogue) {
  static_assert(N * kMostVectors <= kMaxWidth);
  float* const panel = room;
  float* const block = panel + (kMaxDepth * kMaxWidth);
  for (int64_t top = 0; top < b.rows; top += kMaxDepth) {
    const int64_t depth = std::min(kMaxDepth, b.rows - top);
    const Epilogue ending = top + depth == b.rows ? epilogue : Epilogue();
    const MaskedRows rows(a.part(0, top, a.rows, depth), block + (kBlockRows * kMaxWidth));
    for (int64_t column = 0, width = 0; column < b.columns; column += width) {
      const int64_t vectors = even_piece(ceil_div(b.columns - column, N), kMostVectors);
      width = vectors * N;
      const int64_t columns = std::min(width, b.columns - column);
      pack_panel<N>(b.part(top, column, depth, columns), panel);
      if (!std::isfinite(largest_magnitude(std::span(panel, depth * width)))) return false;
      for (int64_t first = 0; first < a.rows; first += kBlockRows) {
        const int64_t end = std::min(first + kBlockRows, a.rows);
        std::fill_n(block, (end - first) * width, 0.0F);
        for (int64_t row = first; top > 0 && row < end; ++row) {
          copy_row(block + ((row - first) * width), out + (row * b.columns) + column, columns);
        }
        for (int64_t slab = 0; slab < rows.slabs(); ++slab) {
          add_slab_of<N, kMostVectors>(vectors, rows, slab, first, end, panel, block);
        }
        for (int64_t row = first; row < end; ++row) {
          finish_row(block + ((row - first) * width), columns, ending, out,
                     (row * b.columns) + column, column);
        }
      }
    }
  }
  return true;
}

}  // namespace

bool multiply_skipping_zeros(const Matrix& a, const Matrix& b, float* out, Tensor& scratch,
                             const Epilogue& epilogue) {
  const Isa isa = cpu_isa();
  // A narrow panel has too few sums under way, and a small `a` does not repay the copies.
  const int64_t least_width = isa == Isa::kAvx512 ? 112 : 64;
  if (isa == Isa::kBaseline || b.columns < least_width || a.rows < 64 || a.columns < kSlab ||
      !is_mostly_zeros(a)) {
    return false;
  }
  const int64_t floats = ((kMaxDepth + kBlockRows) * kMaxWidth) + MaskedRows::floats_needed(a);
  float* room = scratch.reset<float>({floats}).data();
  bool done = false;
  if (isa == Isa::kAvx512) {
    run_with_avx512([&] { done = multiply_panels<16, 7>(a, b, out, room, epilogue); });
  } else {
    run_with_avx2([&] { done = multiply_panels<8, 10>(a, b, out, room, epilogue); });
  }
  return done;
}

}  // namespace cleave::math
