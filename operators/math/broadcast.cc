#include "operators/math/broadcast.h"

#include <algorithm>

#include "operators/math/operands.h"

namespace cleave::math {

Shape broadcast(const Shape& a, const Shape& b) {
  const int rank = std::max(a.rank(), b.rank());
  const auto length_at = [rank](const Shape& shape, int axis) {
    const int own = axis - (rank - shape.rank());
    return own < 0 ? 1 : shape[own];
  };
  Shape result;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t left = length_at(a, axis);
    const int64_t right = length_at(b, axis);
    if (axis > 0 && (left == kBatch || right == kBatch)) {
      fail("broadcasting {} and {} would {}; reshape one so that both have {} axes", to_string(a),
           to_string(b),
           a.has_batch() && b.has_batch() ? "cross two batch axes" : "move the batch axis", rank);
    }
    if (left != right && left != 1 && right != 1) {
      fail("{} and {} cannot be broadcast together", to_string(a), to_string(b));
    }
    result.push_back(left == 1 ? right : left);
  }
  return result;
}

Type broadcast(const Type& a, const Type& b) {
  if (a.dtype != b.dtype) fail("the dtypes differ; nn.cast converts one");
  const Type& first = is_ragged(b) ? b : a;
  const Type& other = is_ragged(b) ? a : b;
  if (is_ragged(first) && !is_ragged(other) &&
      (!other.shape.is_static() || other.shape.rank() > first.shape.rank() - 2)) {
    fail("lists combine only with lists, or with a value that fits one entry; pool or pad them");
  }
  return with_shape(first, broadcast(a.shape, b.shape));
}

Strides broadcast_strides(const Shape& operand, const Shape& result) {
  Strides strides{};
  int64_t stride = 1;
  for (int axis = operand.rank() - 1; axis >= 0; --axis) {
    if (operand[axis] != 1) strides[axis + result.rank() - operand.rank()] = stride;
    stride *= operand[axis];
  }
  return strides;
}

Walk::Walk(const Shape& shape, const Strides& a, const Strides& b) : elements_(shape.elements()) {
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    if (rank_ > 0) {
      Axis& inner = axes_[rank_ - 1];
      if (a[axis] == inner.step_a * inner.length && b[axis] == inner.step_b * inner.length) {
        inner.length *= shape[axis];
        continue;
      }
    }
    axes_[rank_++] = {.length = shape[axis], .step_a = a[axis], .step_b = b[axis]};
  }
}

}  // namespace cleave::math
