#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

#include "framework/base/simd.h"

namespace cleave {

// Without its sign, a float orders as its bits do, and NaN comes after infinity.
inline int32_t magnitude_bits(float value) { return std::bit_cast<int32_t>(value) & 0x7FFFFFFF; }

inline float largest_magnitude(std::span<const float> values) {
  int32_t result = 0;
  vectorized([values, &result] {
    int32_t largest = 0;
    for (const float value : values) {
      largest = std::max(largest, magnitude_bits(value));
    }
    result = largest;
  });
  return std::bit_cast<float>(result);
}

inline bool all_finite(std::span<const float> values) {
  return std::isfinite(largest_magnitude(values));
}

}  // namespace cleave
