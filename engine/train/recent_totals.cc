#include "engine/train/recent_totals.h"

#include <algorithm>

namespace cleave {

void RecentTotals::add(std::span<const std::span<const Value>> packs) {
  constexpr int64_t kSpans = 10;
  for (const std::span<const Value> packed : packs) newest_.add_packed(packed);
  if (newest_.samples() >= std::max<int64_t>(window_ / kSpans, 1)) {
    closed_samples_ += closed_.emplace_back(Closed{newest_.pack(), newest_.samples()}).samples;
    newest_.clear();
  }
  while (!closed_.empty() &&
         closed_samples_ - closed_.front().samples + newest_.samples() >= window_) {
    closed_samples_ -= closed_.front().samples;
    closed_.pop_front();
  }
}

Totals RecentTotals::sum() const {
  Totals sum = newest_;
  for (const Closed& closed : closed_) sum.add_packed(closed.packed);
  return sum;
}

}  // namespace cleave
