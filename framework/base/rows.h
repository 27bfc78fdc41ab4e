#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace cleave {

// N floats that the compiler keeps in vector registers.
template <int N>
struct Lanes {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops a dependent attribute from an alias.
  typedef float Vector __attribute__((vector_size(N * sizeof(float))));
  Vector v;

  void load(const float* from) { std::memcpy(&v, from, sizeof(v)); }
  void store(float* to) const { std::memcpy(to, &v, sizeof(v)); }
  void add(const float* from) {
    Lanes other;
    other.load(from);
    v += other.v;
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
