#pragma once

#include "framework/runtime/tensor.h"
#include "rpc/wire/message.h"

namespace cleave {

// Two bytes for each float.
Tensor to_bfloat16(const Tensor& floats);
void from_bfloat16(std::span<const std::byte> halves, std::span<float> floats);

// What the codec does to the message's floats, for one that stays in its process: the bits must not
// depend on where a pserver runs.
void round_as_on_wire(Message& message);

}  // namespace cleave
