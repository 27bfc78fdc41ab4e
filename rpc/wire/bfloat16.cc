#include "rpc/wire/bfloat16.h"

#include <cstring>

#include "framework/base/bfloat16.h"

namespace cleave {

Tensor to_bfloat16(const Tensor& floats) {
  const std::span<const float> from = floats.read<float>();
  Tensor halves;
  char* to = halves.reset<char>({2 * floats.size()}).data();
  for (size_t i = 0; i < from.size(); ++i) {
    const uint16_t half = to_bfloat16(from[i]);
    std::memcpy(to + (2 * i), &half, sizeof(half));
  }
  return halves;
}

void from_bfloat16(std::span<const std::byte> halves, std::span<float> floats) {
  for (size_t i = 0; i < floats.size(); ++i) {
    uint16_t half = 0;
    std::memcpy(&half, &halves[2 * i], sizeof(half));
    floats[i] = from_bfloat16(half);
  }
}

void round_as_on_wire(Message& message) {
  if (!message.bfloat16) return;
  for (Value& value : message.values) {
    if (value.data.dtype() != DType::kFloat32 || value.data.shape().rank() == 0) continue;
    const Tensor halves = to_bfloat16(value.data);
    from_bfloat16(halves.bytes(), value.data.reset<float>(Shape(value.data.shape())));
  }
}

}  // namespace cleave
