#include "rpc/wire/bfloat16.h"

#include <bit>
#include <cstring>

namespace cleave {

Tensor to_bfloat16(const Tensor& floats) {
  constexpr int32_t kLargest = 0x7F7F0000;
  const std::span<const float> from = floats.read<float>();
  Tensor halves;
  char* to = halves.reset<char>({2 * floats.size()}).data();
  for (size_t i = 0; i < from.size(); ++i) {
    auto bits = std::bit_cast<uint32_t>(from[i]);
    const bool can_round_up = static_cast<int32_t>(bits & 0x7FFFFFFFU) < kLargest;
    bits += can_round_up ? 0x7FFFU + ((bits >> 16U) & 1U) : 0;
    const auto half = static_cast<uint16_t>(bits >> 16U);
    std::memcpy(to + (2 * i), &half, sizeof(half));
  }
  return halves;
}

void from_bfloat16(std::span<const std::byte> halves, std::span<float> floats) {
  for (size_t i = 0; i < floats.size(); ++i) {
    uint16_t half = 0;
    std::memcpy(&half, &halves[2 * i], sizeof(half));
    floats[i] = std::bit_cast<float>(uint32_t{half} << 16U);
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
