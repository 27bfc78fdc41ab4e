#pragma once

namespace cleave::math {

// What one core does in a second, at best, with its data in its own cache.
struct Peak {
  double flops;  // of a product
  double bytes;  // that a copy reads and writes
};

// Takes some milliseconds.
Peak measure_peak();

}  // namespace cleave::math
