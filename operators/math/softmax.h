#pragma once

#include <cstdint>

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

}  // namespace cleave::math
