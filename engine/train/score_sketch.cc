#include "engine/train/score_sketch.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

namespace cleave {
namespace {

// A stable radix sort, which takes a fifth of the time of a comparison sort of this many.
void sort_by_upper_half(std::vector<uint64_t>& entries) {
  constexpr unsigned kBits = 11;
  constexpr uint32_t kDigits = 1U << kBits;
  std::vector<uint64_t> sorted(entries.size());
  for (unsigned shift = 32; shift < 64; shift += kBits) {
    std::array<uint32_t, kDigits> next{};
    for (const uint64_t entry : entries) ++next[(entry >> shift) % kDigits];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0U);
    for (const uint64_t entry : entries) sorted[next[(entry >> shift) % kDigits]++] = entry;
    entries.swap(sorted);
  }
}

}  // namespace

template <typename T>
void ScoreSketch::add_rows(const Value& histogram) {
  const T* row = histogram.data.read<T>().data();
  for (const int64_t key : histogram.index.read<int64_t>()) {
    unsorted_.push_back((static_cast<uint64_t>(key) << 32U) | weights_.size());
    weights_.push_back({row[0], row[1]});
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
  sort_by_upper_half(unsorted_);
  // Growing by the little that is needed would touch new pages every time.
  merged_.reserve(std::bit_ceil(points_.size() + unsorted_.size()));
  merged_.clear();
  constexpr size_t kAhead = 16;
  auto known = points_.begin();
  for (size_t i = 0; i < unsorted_.size(); ++i) {
    const auto weight_of = [&](size_t place) {
      return &weights_[static_cast<uint32_t>(unsorted_[place])];
    };
    if (i + kAhead < unsorted_.size()) __builtin_prefetch(weight_of(i + kAhead));
    const auto key = static_cast<uint32_t>(unsorted_[i] >> 32U);
    const ByClass& weight = *weight_of(i);
    while (known != points_.end() && known->key <= key) merged_.push_back(*known++);
    if (merged_.empty() || merged_.back().key != key) {
      Point& point = merged_.emplace_back();
      point.key = key;
      point.weight = weight;
      if (known != points_.end()) point.passed = known->passed;
    } else {
      for (const int label : {0, 1}) merged_.back().weight[label] += weight[label];
    }
  }
  merged_.insert(merged_.end(), known, points_.end());
  points_.swap(merged_);
  unsorted_.clear();
  weights_.clear();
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
