#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace cleave {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int64_t round_up(int64_t a, int64_t unit) { return ceil_div(a, unit) * unit; }

// N floats that the compiler keeps in vector registers.
template <int N>
struct Lanes {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops a dependent attribute from an alias.
  typedef float Vector __attribute__((vector_size(N * sizeof(float))));
  Vector v;

  void load(const float* from) { std::memcpy(&v, from, sizeof(v)); }
  void store(float* to) const { std::memcpy(to, &v, sizeof(v)); }
  void add(const float* from, float factor = 1) {
    Lanes other;
    other.load(from);
    v += other.v * factor;
  }
};

// Rows are often a few floats wide, where a call or a general vector loop costs more than the work.
// This calls step(Lanes<N>, offset) to cover a row with the widest pieces that fit.
template <typename Step>
void for_each_piece(int64_t width, Step step) {
  int64_t at = 0;
  for (; at + 8 <= width; at += 8) step(Lanes<8>{}, at);
  if (at == width) return;
  if ((width & 4) != 0) step(Lanes<4>{}, width & ~7);
  if ((width & 2) != 0) step(Lanes<2>{}, width & ~3);
  if ((width & 1) != 0) step(Lanes<1>{}, width & ~1);
}

// GCC keeps a Lanes<16> in memory if the CPU's vectors are narrower.
template <int kCount>
struct Vectors {
  void load(const float* from) {
    for (int i = 0; i < kCount; ++i) parts[i].load(from + (8 * i));
  }
  void add(const float* from, float factor = 1) {
    for (int i = 0; i < kCount; ++i) parts[i].add(from + (8 * i), factor);
  }
  void store(float* to) const {
    for (int i = 0; i < kCount; ++i) parts[i].store(to + (8 * i));
  }

  Lanes<8> parts[kCount];
};

// The same with several vectors at once, for sums that each step keeps in registers. They start as
// 0.
template <typename Step>
void for_each_wide_piece(int64_t width, Step step) {
  int64_t at = 0;
  for (; at + 64 <= width; at += 64) step(Vectors<8>{}, at);
  for (; at + 16 <= width; at += 16) step(Vectors<2>{}, at);
  for_each_piece(width - at, [=](auto&& piece, int64_t rest) { step(piece, at + rest); });
}

// Calls step(i) for each i below `count`, a vector at a time. The last vector overlaps the one
// before, so no step may read what a step writes.
template <int N = 16, typename Step>
void for_each_element(int64_t count, Step step) {
  if constexpr (N > 1) {
    if (count < N) return for_each_element<N / 2>(count, step);
  }
  const auto vector_at = [&](int64_t first) {
#ifndef __clang__
#pragma GCC ivdep
#endif
#pragma GCC unroll 1  // keeps the loop for the vectorizer
    for (int i = 0; i < N; ++i) step(first + i);
  };
  int64_t at = 0;
  for (; at + N <= count; at += N) vector_at(at);
  if (at < count) vector_at(count - N);
}

// Combines a row's terms in an order that depends only on their number. read(lanes, at) gives some
// terms, and join(a, b) combines b into a, for vectors and floats alike.
template <typename Read, typename Join>
float fold_row(int64_t count, float start, Read read, Join join) {
  int64_t at = 0;
  if (count >= 8) {
    Lanes<8> all;
    read(all, 0);
    const auto take = [&](Lanes<8>& into, int64_t from) {
      Lanes<8> next;
      read(next, from);
      join(into.v, next.v);
    };
    at = 8;
    // One chain would wait for each of its results.
    if (count >= 32) {
      Lanes<8> others[3];
      for (int i = 0; i < 3; ++i) read(others[i], 8 + (8 * i));
      for (at = 32; at + 32 <= count; at += 32) {
        take(all, at);
        for (int i = 0; i < 3; ++i) take(others[i], at + 8 + (8 * i));
      }
      join(all.v, others[0].v);
      join(others[1].v, others[2].v);
      join(all.v, others[1].v);
    }
    for (; at + 8 <= count; at += 8) take(all, at);
    Lanes<4> half{__builtin_shufflevector(all.v, all.v, 0, 1, 2, 3)};
    join(half.v, __builtin_shufflevector(all.v, all.v, 4, 5, 6, 7));
    join(half.v, __builtin_shufflevector(half.v, half.v, 2, 3, 0, 1));
    join(half.v, __builtin_shufflevector(half.v, half.v, 1, 0, 3, 2));
    start = half.v[0];
  }
  for (; at < count; ++at) {
    Lanes<1> next;
    read(next, at);
    join(start, next.v[0]);
  }
  return start;
}

// A row may be a whole batch, so the sums of its pieces are added in double.
float sum_of_terms(int64_t count, auto read) {
  constexpr int64_t kPiece = 256;
  const auto piece = [=](int64_t first, int64_t length) {
    return fold_row(
        length, 0, [=](auto& lanes, int64_t at) { read(lanes, first + at); },
        [](auto& sum, const auto& term) { sum += term; });
  };
  if (count <= kPiece) return piece(0, count);
  double sum = 0;
  for (int64_t first = 0; first < count; first += kPiece)
    sum += piece(first, std::min(kPiece, count - first));
  return static_cast<float>(sum);
}

inline float sum_of_row(const float* x, int64_t count) {
  return sum_of_terms(count, [=](auto& lanes, int64_t at) { lanes.load(x + at); });
}

inline float dot(const float* a, const float* b, int64_t count) {
  return sum_of_terms(count, [=](auto& lanes, int64_t at) {
    std::remove_reference_t<decltype(lanes)> other;
    lanes.load(a + at);
    other.load(b + at);
    lanes.v *= other.v;
  });
}

// Calls loop(width), with a constant for the commonest widths so that each row is straight code.
template <typename Loop>
void with_width(int64_t width, Loop loop) {
  if (width == 16) {
    loop(std::integral_constant<int64_t, 16>{});
  } else if (width == 1) {
    loop(std::integral_constant<int64_t, 1>{});
  } else {
    loop(width);
  }
}

inline void zero_row(float* to, int64_t width) {
  for_each_piece(width, [=](auto&& piece, int64_t at) { piece.store(to + at); });
}

inline void copy_row(float* to, const float* from, int64_t width) {
  for_each_piece(width, [=](auto&& piece, int64_t at) {
    piece.load(from + at);
    piece.store(to + at);
  });
}

inline void add_row(float* to, const float* from, int64_t width) {
  for_each_piece(width, [=](auto&& piece, int64_t at) {
    piece.load(to + at);
    piece.add(from + at);
    piece.store(to + at);
  });
}

}  // namespace cleave
