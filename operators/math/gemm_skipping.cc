// Compiled with contraction, so that `sum += a * b` is one instruction.
//
// Rows have their zeros in different places, so a tile is one row of `a` by several panels of `b`.
// Every multiplication then needs a load, which is quick only from the nearest cache: so the panels
// are taken in slabs that fit there, and each slab serves a block of rows before the next.
#include <algorithm>
#include <bit>
#include <cstring>

#include "framework/runtime/tensor.h"
#include "operators/math/gemm_panels.h"

namespace cleave::math {
namespace {

using Mask = uint64_t;  // which elements of a row, within a slab, are not zero
constexpr int64_t kSlab = 64;
constexpr int64_t kMaxDepth = 8 * kSlab;  // rows of `b` at a time
constexpr int64_t kBlockRows = 128;
constexpr int kVectors = 8;     // fewer sums under way would leave the multipliers idle
constexpr int64_t kTurned = 8;  // rows of a transposed `a` that are copied side by side

constexpr int64_t kRun = 32;

// Judges by a few short runs of elements that lie together.
bool is_mostly_zeros(const Matrix& a) {
  constexpr int64_t kRuns = 16;
  const Matrix stored = a.transposed(a.column_step != 1);
  int64_t zeros = 0;
  for (int64_t run = 0; run < kRuns; ++run) {
    const float* from = stored.at(run * stored.rows / kRuns, run * (stored.columns - kRun) / kRuns);
    zeros += std::count(from, from + kRun, 0.0F);
  }
  // With the widest vectors, the copy of a transposed matrix takes more to repay.
  return zeros >= kRuns * kRun * (a.column_step != 1 && vector_lanes() == 16 ? 13 : 8) / 20;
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
    vectorized([this] {
      for (int64_t slab = 0; slab < slabs(); ++slab) a_.column_step == 1 ? mark(slab) : turn(slab);
    });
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

  void mark(int64_t slab) const {
    for (int64_t row = 0; row < a_.rows; ++row) {
      masks(slab)[row] = mask_of(a_.at(row, slab * kSlab), length(slab));
    }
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

// Adds one slab's terms to the sums of some rows.
template <int N>
void add_slab(const MaskedRows& a, int64_t slab, int64_t rows, const Panels& b, const Result& out) {
  constexpr int kPerPanel = vectors_per_panel(N);
  const Mask* masks = a.masks(slab);
  const int64_t step = a.step();
  for (int64_t row = 0; row < rows; ++row) {
    const float* factors = a.elements(slab, row);
    const int64_t position = row * out.row_step;
    Lanes<N> sums[kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      sums[i].v = typename Lanes<N>::Vector{};
      if (out.adds) sums[i].load(out.data + position + (i * N));
    }
    for (Mask left = masks[row]; left != 0; left &= left - 1) {
      const int64_t k = std::countr_zero(left);
      const float factor = factors[k * step];
      const float* terms = b.data + (k * kPerPanel * N);
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        Lanes<N> term;
        term.load(terms + (i / kPerPanel * b.panel_step) + (i % kPerPanel * N));
        sums[i].v += factor * term.v;
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      Lanes<N> sum = sums[i];
      finish(sum, out.at(row, 0).epilogue, int64_t{i} * N);
      sum.store(out.data + position + (i * N));
    }
  }
}

template <int N>
void multiply_with_skips(const Matrix& a, const Panels& b, const Result& out) {
  constexpr int64_t kWidth = int64_t{kVectors} * N;
  Tensor room;
  for (int64_t top = 0; top < b.rows; top += kMaxDepth) {
    for (int64_t row = 0; row < a.rows; row += kBlockRows) {
      const Matrix block =
          a.part(row, top, std::min(kBlockRows, a.rows - row), std::min(kMaxDepth, b.rows - top));
      const MaskedRows rows(block, room.reset<float>({MaskedRows::floats_needed(block)}).data());
      for (int64_t column = 0; column < b.columns; column += kWidth) {
        for (int64_t slab = 0; slab < rows.slabs(); ++slab) {
          const int64_t first = top + (slab * kSlab);
          with_lanes<N>([&rows, slab, count = block.rows,
                         terms = b.part(first, column, kSlab, kWidth),
                         sums = for_terms(out.at(row, column), first, first + kSlab, b.rows)] {
            add_slab<N>(rows, slab, count, terms, sums);
          });
        }
      }
    }
  }
}

}  // namespace

bool gains_by_skipping(const Matrix& a, int64_t columns) {
  if (cpu_isa() == Isa::kBaseline || columns < int64_t{kVectors} * vector_lanes()) return false;
  // A row alone has more sums under way here, whatever its zeros.
  if (a.column_step == 1 && a.rows == 1) return true;
  bool gains = false;
  if (a.columns >= kSlab && (a.column_step == 1 || a.rows >= kRun)) {
    vectorized([&] { gains = is_mostly_zeros(a); });
  }
  return gains;
}

int64_t multiply_skipping_zeros(const Matrix& a, const Panels& b, const Result& out) {
  const int64_t columns = b.columns - (b.columns % (int64_t{kVectors} * vector_lanes()));
  if (columns == 0) return 0;
  const Panels whole = b.part(0, 0, b.rows, columns);
  (cpu_isa() == Isa::kAvx512 ? multiply_with_skips<16> : multiply_with_skips<8>)(a, whole, out);
  return columns;
}

}  // namespace cleave::math
