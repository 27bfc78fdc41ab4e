#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "framework/base/host_device.h"

// Functions of one row of classes, on any device.
namespace cleave::math {

// The first of the highest.
CLEAVE_HOST_DEVICE inline int64_t argmax_of(const float* x, int64_t classes) {
  int64_t best = 0;
  for (int64_t i = 1; i < classes; ++i) {
    if (x[best] < x[i]) best = i;
  }
  return best;
}

// The mask may be null.
CLEAVE_HOST_DEVICE inline void softmax_of(const float* x, const float* mask, int64_t classes,
                                          float* y) {
  const auto counts = [=](int64_t i) { return mask == nullptr || mask[i] != 0; };
  float highest = std::numeric_limits<float>::lowest();
  for (int64_t i = 0; i < classes; ++i) {
    if (counts(i)) highest = std::max(highest, x[i]);
  }
  double total = 0;
  for (int64_t i = 0; i < classes; ++i) total += y[i] = counts(i) ? std::exp(x[i] - highest) : 0;
  if (total == 0) return;
  for (int64_t i = 0; i < classes; ++i) y[i] /= static_cast<float>(total);
}

CLEAVE_HOST_DEVICE inline void log_softmax_of(const float* x, int64_t classes, float* y) {
  const float highest = x[argmax_of(x, classes)];
  double total = 0;
  for (int64_t i = 0; i < classes; ++i) total += std::exp(x[i] - highest);
  const auto log_total = static_cast<float>(std::log(total));
  for (int64_t i = 0; i < classes; ++i) y[i] = (x[i] - highest) - log_total;
}

}  // namespace cleave::math
