#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "engine/data/order.h"

namespace cleave::data {

// Tells which samples of a pass its earlier deals have left.
class Remainder {
 public:
  // `count` gives the number of samples in the pass, or its argument if that is less. It is called
  // only if a deal has an even end, whose batches depend on that.
  Remainder(std::span<const Deal> deals, const std::function<int64_t(int64_t most)>& count);

  // For each sample of the pass in turn.
  bool is_next_left();

 private:
  // Follows one deal through the samples that it was made of.
  struct Walk {
    // False past the last batch that was used.
    bool next_batch();

    Order order;
    std::vector<int64_t> used;
    int64_t steps = 0;  // in which any was
    int64_t left = 0;   // after this batch
    int64_t left_at_step = 0;
    int64_t batch = -1;  // over all trainers
    int64_t in_batch = 0;
    bool is_used = false;
  };

  std::vector<Walk> walks_;
};

}  // namespace cleave::data
