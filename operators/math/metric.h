#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "framework/base/host_device.h"

// What one sample adds to the histogram of an AUC, on any device.
namespace cleave::math {

// A bin is a score's sign, exponent and first 13 bits of mantissa. Scores of any scale are thus
// told apart if they differ by one part in 8,192, and only the bins in use are stored.
inline constexpr unsigned kBinBits = 22;

CLEAVE_HOST_DEVICE inline int64_t bin_of(float score) {
  constexpr uint32_t kSign = 1U << 31U;
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);  // -0 becomes 0
  return ((bits & kSign) != 0 ? ~bits : bits | kSign) >> (32 - kBinBits);
}

CLEAVE_HOST_DEVICE inline bool is_bad_label(float label) { return label < 0 || label > 1; }

// `counts` are the weights of negatives and of positives. A NaN score spoils both.
CLEAVE_HOST_DEVICE inline void count_sample(float score, float label, float weight, float* counts) {
  if (std::isnan(score)) weight = score;
  counts[0] += weight * (1 - label);
  counts[1] += weight * label;
}

}  // namespace cleave::math
