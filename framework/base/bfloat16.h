#pragma once

#include <bit>
#include <cstdint>

namespace cleave {

// Rounds to the nearest and then to even. Finite stays finite.
inline uint16_t to_bfloat16(float value) {
  constexpr int32_t kLargest = 0x7F7F0000;
  auto bits = std::bit_cast<uint32_t>(value);
  const bool can_round_up = static_cast<int32_t>(bits & 0x7FFFFFFFU) < kLargest;
  bits += can_round_up ? 0x7FFFU + ((bits >> 16U) & 1U) : 0;
  return static_cast<uint16_t>(bits >> 16U);
}

inline float from_bfloat16(uint16_t half) { return std::bit_cast<float>(uint32_t{half} << 16U); }

}  // namespace cleave
