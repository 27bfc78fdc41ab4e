#pragma once

#include <cstdint>

#include "framework/base/host_device.h"
#include "operators/math/broadcast.h"

namespace cleave::cuda {

// From an element's number within a shape to its place in an operand with the given strides.
class Mapping {
 public:
  // Axes that the operand passes through evenly are joined, since each costs a division.
  Mapping(const Shape& shape, const math::Strides& strides) {
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
      if (shape[axis] == 1) continue;
      if (rank_ > 0 && strides[axis] == steps_[rank_ - 1] * lengths_[rank_ - 1]) {
        lengths_[rank_ - 1] *= shape[axis];
      } else {
        lengths_[rank_] = shape[axis];
        steps_[rank_++] = strides[axis];
      }
    }
  }
  static Mapping broadcast(const Shape& operand, const Shape& result) {
    return {result, math::broadcast_strides(operand, result)};
  }

  CLEAVE_HOST_DEVICE int64_t operator()(int64_t element) const {
    int64_t place = 0;
    for (int axis = 0; axis + 1 < rank_; ++axis) {
      place += element % lengths_[axis] * steps_[axis];
      element /= lengths_[axis];
    }
    return rank_ == 0 ? 0 : place + (element * steps_[rank_ - 1]);
  }

 private:
  int64_t lengths_[Shape::kMaxRank]{};  // innermost first
  int64_t steps_[Shape::kMaxRank]{};
  int64_t rank_ = 0;
};

}  // namespace cleave::cuda
