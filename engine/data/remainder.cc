#include "engine/data/remainder.h"

#include <algorithm>

namespace cleave::data {

bool Remainder::Walk::next_batch() {
  const auto trainers = static_cast<int>(used.size());
  is_used = false;
  if (left == 0 || (batch + 1) / trainers >= steps) return false;
  const auto rank = static_cast<int>(++batch % trainers);
  if (rank == 0) left_at_step = left;
  in_batch = order.batch_samples(left_at_step, rank, trainers);
  left -= in_batch;
  is_used = batch / trainers < used[rank];
  return true;
}

Remainder::Remainder(std::span<const Deal> deals, const std::function<int64_t(int64_t)>& count) {
  // With so many, no deal came near the end of its samples.
  double plenty = 0;
  for (const auto& [batching, batches] : deals) {
    Walk& walk = walks_.emplace_back(
        Walk{{.batch_size = batching.batch_size, .even_end = batching.even_end}, batches});
    walk.order.check();
    if (batches.empty()) fail("a deal needs a trainer");
    walk.steps = std::ranges::max(batches);
    plenty += (static_cast<double>(walk.steps) + 2) * batching.batch_size * batches.size();
  }
  auto samples = static_cast<int64_t>(std::min(plenty, 0x1p60));
  if (std::ranges::any_of(deals, [](const Deal& deal) { return deal.batching.even_end; })) {
    samples = count(samples);
  }
  for (Walk& walk : walks_) {
    walk.left = samples;
    for (Walk ahead = walk; ahead.next_batch();) samples -= ahead.is_used ? ahead.in_batch : 0;
  }
}

bool Remainder::is_next_left() {
  for (Walk& walk : walks_) {
    while (walk.in_batch == 0 && walk.next_batch()) {
    }
    if (walk.in_batch > 0) --walk.in_batch;
    if (walk.is_used) return false;
  }
  return true;
}

}  // namespace cleave::data
