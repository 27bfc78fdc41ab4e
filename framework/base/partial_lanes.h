#pragma once

#include <cstring>

#include "framework/base/rows.h"
#include "framework/base/simd.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// Loads and stores of a vector's first `count` floats, for the end of a row. A load sets the others
// to zero. With 8 or 16 lanes, only code that is compiled for vectors that wide may call them.
namespace cleave {

template <int N>
void load_first(Lanes<N>& lanes, const float* from, int count) {
  lanes = Lanes<N>{};
  std::memcpy(&lanes, from, count * sizeof(float));
}

template <int N>
void store_first(const Lanes<N>& lanes, float* to, int count) {
  std::memcpy(to, &lanes, count * sizeof(float));
}

#ifdef __x86_64__
[[CLEAVE_AVX2]] inline __m256i first_of_eight(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

[[CLEAVE_AVX2]] inline void load_first(Lanes<8>& lanes, const float* from, int count) {
  lanes.v = _mm256_maskload_ps(from, first_of_eight(count));
}

[[CLEAVE_AVX2]] inline void store_first(const Lanes<8>& lanes, float* to, int count) {
  _mm256_maskstore_ps(to, first_of_eight(count), lanes.v);
}

[[CLEAVE_AVX512]] inline void load_first(Lanes<16>& lanes, const float* from, int count) {
  lanes.v = _mm512_maskz_loadu_ps((1U << count) - 1, from);
}

[[CLEAVE_AVX512]] inline void store_first(const Lanes<16>& lanes, float* to, int count) {
  _mm512_mask_storeu_ps(to, (1U << count) - 1, lanes.v);
}
#endif

}  // namespace cleave
