#include "engine/data/scaling.h"

#include <algorithm>
#include <functional>
#include <limits>

namespace cleave::data {
namespace {

// With "auto", no scaled value of the sample is further than this from its mean, and no later one
// further than twice that.
constexpr double kFurthest = 8;
// A long tail reaches this many times a typical value. Rare values of one size make none, and
// the log would only press them together.
constexpr double kLongTail = 32;
// A label so many deviations from the mean would swamp an optimizer's memory of all other steps.
constexpr double kWildestLabel = 1000;

// Running mean and deviation, by Welford's method.
struct Moments {
  int64_t count = 0;
  double mean = 0;
  double squares = 0;
  double least = std::numeric_limits<double>::infinity();
  double most = -std::numeric_limits<double>::infinity();

  void add(double x) {
    const double step = x - mean;
    mean += step / static_cast<double>(++count);
    squares += step * (x - mean);
    least = std::min(least, x);
    most = std::max(most, x);
  }
  [[nodiscard]] double deviation() const { return std::sqrt(squares / static_cast<double>(count)); }
  [[nodiscard]] double reach() const { return std::max(most - mean, mean - least); }
};

Moments moments_of(const std::vector<double>& numbers, bool logged) {
  Moments moments;
  for (const double x : numbers) moments.add(logged ? signed_log(x) : x);
  return moments;
}

// A stray 1e9 among prices would press all the others into one value.
void drop_wild(std::vector<double>& numbers) {
  constexpr size_t kFewest = 20;
  constexpr double kRanges = 100;
  if (numbers.size() < kFewest) return;
  std::vector<double> sorted = numbers;
  const auto margin = static_cast<int64_t>(1 + (sorted.size() / 1000));
  std::ranges::nth_element(sorted, sorted.begin() + margin);
  const double low = sorted[margin];
  std::ranges::nth_element(sorted, sorted.end() - 1 - margin);
  const double high = *(sorted.end() - 1 - margin);
  const double room = kRanges * (high - low);
  if (room > 0) std::erase_if(numbers, [&](double x) { return x < low - room || x > high + room; });
}

// One value far beyond all others, such as -999, stands for "unknown", however often it occurs.
bool drop_sentinel(std::vector<double>& numbers) {
  constexpr double kRanges = 5;
  constexpr size_t kFewest = 20;
  const auto [least, most] = std::ranges::minmax(numbers);
  for (const double end : {least, most}) {
    Moments rest;
    for (const double x : numbers) {
      if (x != end) rest.add(x);
    }
    const auto others = static_cast<size_t>(rest.count);
    const double gap = std::max(rest.least - end, end - rest.most);
    if (others >= kFewest && 2 * others > numbers.size() && others + 1 < numbers.size() &&
        rest.most > rest.least && gap > kRanges * (rest.most - rest.least)) {
      std::erase(numbers, end);
      return true;
    }
  }
  return false;
}

bool has_long_tail(const std::vector<double>& numbers, const Moments& plain) {
  if (plain.reach() <= 1000 || plain.reach() <= kFurthest * plain.deviation()) return false;
  Moments magnitudes;
  for (const double x : numbers) {
    if (x != 0) magnitudes.add(std::abs(signed_log(x)));
  }
  return plain.reach() > kLongTail * std::expm1(magnitudes.mean);
}

void scale_feature(Column& column, std::vector<double> numbers, bool is_auto) {
  // A long vector has the variance of so many columns, or it would drown the others.
  constexpr double kColumnsOfAVector = 16;
  const bool has_sentinel = is_auto && drop_sentinel(numbers);
  if (is_auto) drop_wild(numbers);
  Moments moments = moments_of(numbers, false);
  // Of a constant, other values could be any size.
  column.log = is_auto && (moments.reach() == 0 || has_long_tail(numbers, moments));
  if (column.log) moments = moments_of(numbers, true);
  column.center = moments.mean;
  column.spread = moments.deviation();
  if (!is_auto) return;
  column.spread *= std::sqrt(std::max(1.0, column.width / kColumnsOfAVector));
  column.spread = std::max(column.spread, moments.reach() / kFurthest);
  column.limit = has_sentinel ? 1 + (moments.reach() / column.spread) : 2 * kFurthest;
}

// An entry that is absent counts as 0, so the weights of a list cannot be centred.
void scale_weights(Column& column, std::vector<double> numbers, bool is_auto) {
  if (is_auto) drop_wild(numbers);
  const Moments moments = moments_of(numbers, false);
  if (!is_auto) {
    column.spread = std::hypot(moments.mean, moments.deviation());
    return;
  }
  const double largest = std::max(moments.most, -moments.least);
  column.log = largest > 2 * kFurthest;
  column.limit = 2 * std::max(kFurthest, column.log ? signed_log(largest) : largest);
}

void describe_label(Column& column, const std::vector<double>& numbers, bool is_auto) {
  const Moments moments = moments_of(numbers, false);
  column.center = moments.mean;
  column.spread = moments.deviation();
  if (is_auto && column.spread > 0) {
    column.limit = std::max(kWildestLabel, kFurthest * moments.reach() / column.spread);
  }
}

}  // namespace

void check_scaling(std::string_view scaling) {
  if (scaling != "auto" && scaling != "standard" && scaling != "log" && scaling != "none") {
    fail("scaling must be auto, standard, log or none, got {}", shown(scaling));
  }
}

void choose_scaling(Column& column, std::vector<double> numbers, std::string_view scaling) {
  const bool is_auto = scaling == "auto";
  if (numbers.empty() && column.role == ColumnRole::kWeight) numbers = {1};
  if (column.role == ColumnRole::kWeight) {
    column.center = moments_of(numbers, false).mean;
  } else if (column.role == ColumnRole::kLabel) {
    if (scaling != "none" && !numbers.empty()) describe_label(column, numbers, is_auto);
  } else if (scaling == "log" || scaling == "none" || numbers.empty()) {
    column.log = scaling == "log" || is_auto;
  } else {
    (column.role == ColumnRole::kNumeric ? scale_feature : scale_weights)(
        column, std::move(numbers), is_auto);
  }
  if (column.spread < 1e-30) column.spread = 1;
}

}  // namespace cleave::data
