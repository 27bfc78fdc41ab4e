#pragma once

#include <cstdint>

#include "framework/base/hash.h"

namespace cleave::sim {

// Random draws that are the same with every standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(mix_bits(seed)) {}

  uint64_t bits() { return mix_bits(state_ += 0x9E3779B97F4A7C15ULL); }
  // Both ends included.
  int from(int least, int most) { return least + static_cast<int>(bits() % (most - least + 1)); }
  double between(double least, double most) {
    return least + ((most - least) * static_cast<double>(bits() >> 11U) * 0x1p-53);
  }
  bool chance(double probability) { return between(0, 1) < probability; }

 private:
  uint64_t state_;
};

}  // namespace cleave::sim
