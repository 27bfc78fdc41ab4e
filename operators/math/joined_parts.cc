#include "operators/math/joined_parts.h"

#include <algorithm>

#include "operators/math/embedding.h"

namespace cleave::math {

bool is_gather(const Attrs& attrs, int input) {
  return std::ranges::binary_search(attrs.get<Ints>("gathers"), input);
}

int64_t joined_width(const ShapeContext& op, int inputs) {
  if (!std::ranges::is_sorted(op.attrs().get<Ints>("gathers"))) fail("`gathers` must be in order");
  int64_t total = 0;
  for (int i = 0; i < inputs; ++i) {
    Type part = float_input(op, i);
    if (is_gather(op.attrs(), i)) {
      if (++i == inputs) fail("the last rows have no positions");
      part = gathered_type(op, i - 1, i);
    }
    const Shape& shape = part.shape;
    if (is_ragged(part) || shape.rank() < 2 || shape[0] != kBatch ||
        !subshape(shape, 1, shape.rank()).is_static()) {
      fail("'{}' must have the batch axis, and then known lengths", op.input_var(i).name);
    }
    if (__builtin_add_overflow(total, shape.row_size(), &total)) fail("the result is too large");
  }
  return total;
}

}  // namespace cleave::math
