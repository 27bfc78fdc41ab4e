#pragma once

#include <cstddef>
#include <span>

#include "framework/runtime/tensor.h"

namespace cleave {

// The sum or mean, from left to right, of two or more terms whose bytes are numbers of that dtype.
// Each is as large as `out`, which can be the memory of one of them.
void add_up(std::span<const Tensor* const> terms, DType dtype, bool mean, std::span<std::byte> out);

}  // namespace cleave
