#pragma once

#include <cstdint>

#include "operators/math/gemm.h"

// Products of operands that are rounded to bfloat16, with sums in float32.
namespace cleave::math {

// A matrix with no gaps, row after row or, if `is_transposed`, column after column.
struct Halves {
  // Rounds into room for as many numbers.
  static Halves of(const Matrix& matrix, void* room);

  const uint16_t* data;
  int64_t rows;
  int64_t columns;
  bool is_transposed;
};

// On the threads that parallel_for has, which change no bit.
void multiply(const Matrix& a, const Halves& b, const Result& out);
// For two large operands whose inner length varies.
void multiply_rounded(const Matrix& a, const Matrix& b, const Result& out);

// What libcleave_onednn.so exports, as `cleave_onednn`.
struct OneDnnLibrary {
  bool (*cpu_multiplies_bfloat16)();
  // On the calling thread. Ignores the epilogue, and returns null or an error's text.
  const char* (*multiply)(const Halves& a, const Halves& b, const Result& out);
};

}  // namespace cleave::math
