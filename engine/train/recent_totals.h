#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "engine/train/totals.h"

namespace cleave {

// Totals over the latest samples, in constant memory. Sums are kept for a few spans of samples, and
// the oldest span goes once the others fill the window without it.
class RecentTotals {
 public:
  RecentTotals(Totals empty, int64_t window) : newest_(std::move(empty)), window_(window) {}

  // What several trainers have packed of the same steps.
  void add(std::span<const std::span<const Value>> packs);
  [[nodiscard]] Totals sum() const;

 private:
  struct Closed {
    std::vector<Value> packed;
    int64_t samples = 0;
  };

  Totals newest_;
  int64_t window_;
  std::deque<Closed> closed_;
  int64_t closed_samples_ = 0;
};

}  // namespace cleave
