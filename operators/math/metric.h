#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "framework/base/host_device.h"

// What one sample adds to the histogram of an AUC, on any device.
namespace cleave::math {

// Each float32 has a bin of its own, in their order. Only the bins in use are stored.
CLEAVE_HOST_DEVICE inline int64_t bin_of(float score) {
  constexpr uint32_t kSign = 1U << 31U;
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);  // -0 becomes 0
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}

CLEAVE_HOST_DEVICE inline bool is_bad_label(float label) { return label < 0 || label > 1; }

// `counts` are the weights of negatives and of positives. A NaN score spoils both.
template <typename Count>
CLEAVE_HOST_DEVICE void count_sample(float score, float label, float weight, Count* counts) {
  if (std::isnan(score)) weight = score;
  counts[0] += weight * (1 - label);
  counts[1] += weight * label;
}

}  // namespace cleave::math
