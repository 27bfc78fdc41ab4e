#include "engine/data/integers.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace cleave::data {
namespace {

// In standard deviations of chance. It is high, since a table can have thousands of columns.
constexpr double kSignificant = 4.5;

// The rows that have one value. Labels are standardised.
struct Group {
  double value = 0;
  double rows = 0;
  double sum = 0;

  [[nodiscard]] double mean() const { return sum / rows; }
};

struct Groups {
  std::vector<Group> all;  // in the order of their values
  double rows = 0;
  double kurtosis = 0;  // of the labels; 0 if they do not vary
};

Groups groups_of(std::span<const double> values, std::span<const double> labels) {
  absl::flat_hash_map<double, Group> by_value;
  std::vector<double> used;
  for (size_t row = 0; row < values.size(); ++row) {
    const double label = labels.empty() ? 0 : labels[row];
    if (std::isnan(values[row]) || std::isnan(label)) continue;
    Group& group = by_value[values[row]];
    group = {values[row], group.rows + 1, group.sum + label};
    used.push_back(label);
  }
  Groups groups{.rows = static_cast<double>(used.size())};
  double mean = 0;
  double variance = 0;
  for (const double label : used) mean += label / groups.rows;
  for (const double label : used) variance += (label - mean) * (label - mean) / groups.rows;
  const double scale = variance > 1e-12 ? 1 / std::sqrt(variance) : 0;
  for (const double label : used) {
    const double square = (label - mean) * (label - mean) * scale * scale;
    groups.kurtosis += square * square / groups.rows;
  }
  for (const auto& [value, group] : by_value) {
    groups.all.push_back({value, group.rows, (group.sum - (mean * group.rows)) * scale});
  }
  std::ranges::sort(groups.all, {}, &Group::value);
  return groups;
}

// The variance of the values' own effects on the label, or 0 if chance explains it. It compares
// each value with the middle of its two neighbours, which a smooth curve passes near.
double rough_variance(const Groups& groups) {
  constexpr double kMostWeight = 8;
  double excess = 0;
  double chance = 0;
  double unit = 0;  // the excess that a variance of 1 would give
  for (size_t i = 1; i + 1 < groups.all.size(); ++i) {
    const Group& low = groups.all[i - 1];
    const Group& own = groups.all[i];
    const Group& high = groups.all[i + 1];
    const double gap = own.mean() - ((low.mean() + high.mean()) / 2);
    const double noise = (1 / own.rows) + (0.25 / low.rows) + (0.25 / high.rows);
    const double weight = std::min(own.rows - 1, kMostWeight);
    excess += weight * ((gap * gap / noise) - 1);
    unit += weight * 1.5 / noise;
    // Twice, since each gap shares its values with the next.
    chance += 2 * weight * weight * (2 + (groups.kurtosis * noise));
  }
  return excess > kSignificant * std::sqrt(chance) && unit > 0 ? excess / unit : 0;
}

// The label's variance between a few stretches of the values, or 0 if chance and the values' own
// effects explain it.
double trend_variance(const Groups& groups, double rough) {
  constexpr size_t kMostStretches = 6;
  const auto most =
      static_cast<double>(std::clamp<size_t>(groups.all.size() / 3, 2, kMostStretches));
  double statistic = 0;
  double variance = 0;
  double stretches = 0;
  double left = groups.rows;
  Group stretch;
  double squared_rows = 0;
  for (const Group& group : groups.all) {
    stretch.rows += group.rows;
    stretch.sum += group.sum;
    squared_rows += group.rows * group.rows;
    if (stretch.rows < left / (most - stretches)) continue;
    statistic += stretch.sum * stretch.sum / (stretch.rows + (rough * squared_rows));
    variance += stretch.sum * stretch.mean() / groups.rows;
    left -= stretch.rows;
    ++stretches;
    stretch = {};
    squared_rows = 0;
  }
  return statistic > stretches + (kSignificant * std::sqrt(2 * stretches)) ? variance : 0;
}

}  // namespace

IntegerEvidence weigh_integers(std::span<const double> values, const LabelViews& labels) {
  const Groups groups = groups_of(values, labels.empty() ? std::span<const double>() : labels[0]);
  IntegerEvidence evidence{static_cast<int64_t>(groups.rows), std::ssize(groups.all)};
  if (evidence.distinct < 3) return evidence;
  double rough = 0;
  double trend = 0;
  size_t rough_views = 0;
  for (size_t view = 0; view < labels.size() && groups.kurtosis > 0; ++view) {
    const Groups seen = view == 0 ? groups : groups_of(values, labels[view]);
    const double own = rough_variance(seen);
    rough_views += static_cast<size_t>(own > 0);
    rough += own / static_cast<double>(labels.size());
    trend += trend_variance(seen, own) / static_cast<double>(labels.size());
  }
  evidence.has_trend = trend > 0;
  evidence.is_rough = rough > trend / 2 && 2 * rough_views > labels.size();
  evidence.is_very_rough = evidence.is_rough && rough > 0.2;
  // Without the ends, where a lone 0 or -1 may stand for "none".
  const double low = groups.all[groups.all.size() / 20].value;
  const double range = groups.all[groups.all.size() - 1 - (groups.all.size() / 20)].value - low;
  const double middle = (groups.all[groups.all.size() / 2].value - low) / range;
  const double commonest = std::ranges::max(groups.all, {}, &Group::rows).rows;
  evidence.is_even =
      middle > 0.3 && middle < 0.7 &&
      commonest < std::max(0.2, 2.0 / static_cast<double>(evidence.distinct)) * groups.rows;
  constexpr double kRowsOfACommonValue = 5;
  double common = 0;
  for (const Group& group : groups.all)
    common += group.rows >= kRowsOfACommonValue ? group.rows : 0;
  evidence.has_common_values = common > groups.rows / 4;
  evidence.is_sparse = range > 100 * static_cast<double>(evidence.distinct) &&
                       evidence.count > 3 * evidence.distinct;
  return evidence;
}

}  // namespace cleave::data
