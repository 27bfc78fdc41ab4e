#pragma once

#include <array>
#include <cstdint>

namespace cleave {

// The sum of element(i)^2 over a row, in an order that depends on nothing but the width.
template <typename Element>
double row_sum_of_squares(int64_t width, Element element) {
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

}  // namespace cleave
