#pragma once

#include "framework/runtime/tensor.h"

namespace cleave {

// Two bytes for each float, rounded to the nearest and then to even. Finite stays finite.
Tensor to_bfloat16(const Tensor& floats);
void from_bfloat16(std::span<const std::byte> halves, std::span<float> floats);

}  // namespace cleave
