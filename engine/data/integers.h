#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace cleave::data {

// Each row's label as a number, or NaN. Several classes take several such views to tell them apart,
// and with no label there is none.
using LabelViews = std::vector<std::vector<double>>;

// What a column of whole numbers shows of whether they are ids or amounts.
struct IntegerEvidence {
  int64_t count = 0;
  int64_t distinct = 0;
  // The label differs between neighbouring values by more than chance, as it does between ids.
  bool is_rough = false;
  // So much that a value which occurs once or twice is still worth learning.
  bool is_very_rough = false;
  // The label rises or falls along the values, as it does along an amount.
  bool has_trend = false;
  // The values lie evenly over their range, as ids do. Amounts crowd at its low end.
  bool is_even = false;
  // Enough rows have a common value for a model to learn the values one by one.
  bool has_common_values = false;
  // Few of that range's values occur, but those recur.
  bool is_sparse = false;
};

// `values` has a number for each row, or NaN.
IntegerEvidence weigh_integers(std::span<const double> values, const LabelViews& labels);

}  // namespace cleave::data
