#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "framework/base/host_device.h"

namespace cleave {

// The sum of element(i)^2 over a row, in an order that depends on nothing but the width.
template <typename Element>
CLEAVE_HOST_DEVICE double row_sum_of_squares(int64_t width, Element element) {
  constexpr int kLanes = 8;
  const auto square = [&](int64_t i) {
    const double value = element(i);
    return value * value;
  };
  double total = 0;
  int64_t at = 0;
  if (width >= kLanes) {
    std::array<double, kLanes> lanes{};
    for (; at + kLanes <= width; at += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += square(at + lane);
    }
    total = ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
            ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
  }
  for (; at < width; ++at) total += square(at);
  return total;
}

// A sum of squares is a fixed-point number whose digit i is worth 2^(32 i + kLowestPower). Digits
// are never carried, so adding is exact in any order, with room for 2^31 rows. Each row's own sum
// is first cut to its 32 leading bits. Together the digits span every row of finite floats.
inline constexpr int kDigitBits = 32;
inline constexpr int kLowestPower = -330;
inline constexpr int kDigits = 21;

// Calls add(digit, amount) for the row's sum of squares. False if that is not finite.
template <typename Add>
CLEAVE_HOST_DEVICE bool add_square_of_row(const float* row, int64_t width, Add add) {
  const double square = row_sum_of_squares(width, [row](int64_t at) { return row[at]; });
  if (square == 0) return true;
  if (!std::isfinite(square)) return false;
  const auto bits = std::bit_cast<uint64_t>(square);
  const int power = static_cast<int>(bits >> 52U) - 1023;
  const uint64_t leading = ((bits << 11U) | (uint64_t{1} << 63U)) >> 32U;
  const unsigned place = power - (kDigitBits - 1) - kLowestPower;
  const uint64_t shifted = leading << (place % kDigitBits);
  add(place / kDigitBits, static_cast<uint32_t>(shifted));
  add((place / kDigitBits) + 1, static_cast<uint32_t>(shifted >> 32U));
  return true;
}

}  // namespace cleave
