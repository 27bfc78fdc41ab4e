#pragma once

namespace cleave {

// Takes the weights of each class in the bins of a histogram, from the lowest score to the highest.
struct AucSum {
  void add(double bin_negatives, double bin_positives) {
    ordered_pairs += bin_positives * (negatives + (bin_negatives / 2));
    negatives += bin_negatives;
    positives += bin_positives;
  }
  [[nodiscard]] double pairs() const { return negatives * positives; }

  double negatives = 0;
  double positives = 0;
  double ordered_pairs = 0;
};

}  // namespace cleave
