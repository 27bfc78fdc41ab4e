#pragma once

#include <cmath>

#include "framework/base/host_device.h"
#include "operators/math/operands.h"

// What the ops along one axis share, on any device.
namespace cleave::math {

// An array as runs of rows along the op's axis: each sample's list, or all of a known length.
struct Runs {
  // `offsets` are those of x, wherever the kernel runs. They are read only along the lists' axis.
  Runs(const Value& x, const Attrs& attrs, const int64_t* offsets);

  [[nodiscard]] CLEAVE_HOST_DEVICE int64_t first_row(int64_t run) const {
    return offsets == nullptr ? run * length : offsets[run];
  }

  const int64_t* offsets = nullptr;
  int64_t count = 0;
  int64_t length = 0;
  int64_t width = 0;
  Shape shape;  // without the axis
};

// A NaN counts as the greatest.
CLEAVE_HOST_DEVICE inline bool is_same(float x, float greatest) {
  return x == greatest || std::isnan(x);
}

// Checks the indices' shape, and gives that of x around the axis.
Around around_taken(const KernelContext& op);

}  // namespace cleave::math
