#include "engine/train/score_sketch.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace cleave {
namespace {

// A stable radix sort, which takes a fifth of the time of a comparison sort of this many.
template <typename Point>
void sort_by_key(std::vector<Point>& points) {
  constexpr unsigned kBits = 11;
  constexpr uint32_t kDigits = 1U << kBits;
  std::vector<Point> sorted(points.size());
  for (unsigned shift = 0; shift < 32; shift += kBits) {
    std::array<size_t, kDigits> next{};
    for (const Point& point : points) ++next[(point.key >> shift) % kDigits];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), size_t{0});
    for (const Point& point : points) sorted[next[(point.key >> shift) % kDigits]++] = point;
    points.swap(sorted);
  }
}

}  // namespace

template <typename T>
void ScoreSketch::add_rows(const Value& histogram) {
  const T* row = histogram.data.read<T>().data();
  for (const int64_t key : histogram.index.read<int64_t>()) {
    unsorted_.push_back({.key = static_cast<uint32_t>(key), .weight = {row[0], row[1]}});
    row += 2;
    if (++added_ == kExactScores) compress();
  }
}

void ScoreSketch::add(const Value& histogram) {
  if (histogram.data.dtype() == DType::kFloat32) return add_rows<float>(histogram);
  add_rows<double>(histogram);
}

void ScoreSketch::sort_in() const {
  if (unsorted_.empty()) return;
  sort_by_key(unsorted_);
  std::vector<Point> merged;
  merged.reserve(points_.size() + unsorted_.size());
  auto known = points_.begin();
  for (Point point : unsorted_) {
    while (known != points_.end() && known->key <= point.key) merged.push_back(*known++);
    if (!merged.empty() && merged.back().key == point.key) {
      for (const int label : {0, 1}) merged.back().weight[label] += point.weight[label];
      continue;
    }
    if (known != points_.end()) point.passed = known->passed;
    merged.push_back(point);
  }
  merged.insert(merged.end(), known, points_.end());
  points_ = std::move(merged);
  unsorted_.clear();
}

void ScoreSketch::compress() {
  added_ = 0;
  sort_in();
  if (points_.size() <= kExactScores) return;
  ByClass allowed{};
  for (const Point& point : points_) {
    for (const int label : {0, 1}) allowed[label] += kRankError * std::abs(point.weight[label]);
  }
  auto kept = points_.rbegin();
  for (auto below = kept + 1; below != points_.rend(); ++below) {
    const ByClass passed{kept->passed[0] + std::abs(below->weight[0]),
                         kept->passed[1] + std::abs(below->weight[1])};
    // Once a weight is NaN, so is the result, and nothing needs to be kept apart.
    if (passed[0] > allowed[0] || passed[1] > allowed[1]) {
      *++kept = *below;
      continue;
    }
    for (const int label : {0, 1}) {
      kept->weight[label] += below->weight[label];
      kept->passed[label] = static_cast<float>(passed[label]);
    }
  }
  points_.erase(points_.begin(), (kept + 1).base());
}

template <typename T>
Value ScoreSketch::rows() const {
  Value result = Value::sparse({}, {});
  int64_t* key = result.index.reset<int64_t>({std::ssize(points_)}).data();
  T* row = result.data.reset<T>({std::ssize(points_), 2}).data();
  for (const Point& point : points_) {
    *key++ = point.key;
    for (const double weight : point.weight) *row++ = static_cast<T>(weight);
  }
  return result;
}

Value ScoreSketch::histogram(DType dtype) const {
  sort_in();
  return dtype == DType::kFloat32 ? rows<float>() : rows<double>();
}

}  // namespace cleave
