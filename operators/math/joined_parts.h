#pragma once

#include <cstdint>

#include "operators/math/operands.h"

// The inputs of an op that reads parts side by side, each flattened to [batch, n]. An input whose
// place is in the attribute `gathers` is rows, and makes one part with the positions that follow
// it.
namespace cleave::math {

bool is_gather(const Attrs& attrs, int input);

// The width of the parts among the first `inputs`.
int64_t joined_width(const ShapeContext& op, int inputs);

}  // namespace cleave::math
