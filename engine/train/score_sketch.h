#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "framework/runtime/value.h"

namespace cleave {

// The sum of the histograms of an AUC over any number of batches, in little memory.
//
// It is a quantile summary after Greenwald and Khanna, of both classes at once. Beyond kExactScores
// distinct scores, it moves the weight of some up to the next that it keeps. At most kRankError of
// a class's weight ever passes over any one place. Moving the negatives so can only lower the AUC,
// and moving the positives only raise it, each by at most kRankError.
class ScoreSketch {
 public:
  static constexpr double kRankError = 2e-5;
  static constexpr size_t kExactScores = size_t{1} << 17U;

  // Takes and gives what auc_histogram does, in float32 or float64.
  void add(const Value& histogram);
  [[nodiscard]] Value histogram(DType dtype) const;

 private:
  using ByClass = std::array<double, 2>;
  struct Point {
    uint32_t key = 0;
    ByClass weight{};
    std::array<float, 2> passed{};  // at most this has moved over any place in the gap below
  };

  template <typename T>
  void add_rows(const Value& histogram);
  template <typename T>
  [[nodiscard]] Value rows() const;
  // Changes nothing that can be seen, so a result does not depend on when others were asked for.
  void sort_in() const;
  void compress();

  mutable std::vector<Point> points_;  // distinct, and rising
  mutable std::vector<Point> merged_;  // kept for its memory
  // The rows that are not among the points yet. Each entry is a key above its place in `weights_`.
  mutable std::vector<uint64_t> unsorted_;
  mutable std::vector<ByClass> weights_;
  size_t added_ = 0;  // since the last compression
};

}  // namespace cleave
