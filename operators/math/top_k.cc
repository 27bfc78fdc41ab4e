#include "operators/math/top_k.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "framework/base/error.h"
#include "framework/base/thread_pool.h"

namespace cleave::math {
namespace {

constexpr int64_t kQueriesAtATime = 96;
constexpr int64_t kItemsAtATime = 512;
constexpr float kLowest = -std::numeric_limits<float>::infinity();

// The best items so far of one query.
class Best {
 public:
  Best(int64_t k, std::span<const int64_t> left_out)
      : k_(k), left_out_(left_out.begin(), left_out.end()) {
    std::ranges::sort(left_out_);
  }

  void offer(std::span<const float> scores, int64_t first) {
    constexpr size_t kAtOnce = 32;
    for (size_t start = 0; start < scores.size(); start += kAtOnce) {
      const auto some = scores.subspan(start, std::min(kAtOnce, scores.size() - start));
      // Few are good enough, and to count them takes no branch.
      int good = 0;
      for (const float bar = bar_; const float score : some) good += static_cast<int>(score > bar);
      for (size_t i = 0; good > 0 && i < some.size(); ++i) {
        if (some[i] > bar_) take({-some[i], first + static_cast<int64_t>(start + i)});
      }
    }
  }

  void write(std::span<int64_t> places, std::span<float> scores) {
    std::ranges::sort(heap_);
    heap_.resize(k_, {-kLowest, -1});
    std::ranges::transform(heap_, places.begin(), &Entry::second);
    std::ranges::transform(heap_, scores.begin(), [](const Entry& entry) { return -entry.first; });
  }

 private:
  using Entry = std::pair<float, int64_t>;  // with the score negated, so that the worst is greatest

  void take(const Entry& entry) {
    if (std::ranges::binary_search(left_out_, entry.second)) return;
    if (heap_.size() == k_) {
      std::ranges::pop_heap(heap_);
      heap_.pop_back();
    }
    heap_.push_back(entry);
    std::ranges::push_heap(heap_);
    if (heap_.size() == k_) bar_ = -heap_[0].first;
  }

  size_t k_;
  std::vector<int64_t> left_out_;
  std::vector<Entry> heap_;
  float bar_ = kLowest;
};

}  // namespace

TopK top_k(const Matrix& queries, const Matrix& items, int64_t k,
           absl::FunctionRef<std::span<const int64_t>(int64_t query)> left_out) {
  if (k < 1) fail("k must be at least 1, got {}", k);
  const int64_t width = items.columns;
  if (queries.columns != width) {
    fail("the queries have {} numbers each, and the items {}", queries.columns, width);
  }
  const int64_t parts = (items.rows + kItemsAtATime - 1) / kItemsAtATime;
  const int64_t part_size = Panels::size_of(width, kItemsAtATime);
  Tensor room;
  float* const packed = room.reset<float>({parts, part_size}).data();
  std::vector<Panels> panels(parts);
  parallel_for(parts, [&](int64_t part, int /*slot*/) {
    const int64_t first = part * kItemsAtATime;
    const Matrix some = items.part(first, 0, std::min(kItemsAtATime, items.rows - first), width);
    panels[part] = Panels::pack(some.transposed(), packed + (part * part_size));
  });

  TopK top;
  const std::span<int64_t> places = top.places.reset<int64_t>({queries.rows, k});
  const std::span<float> scores = top.scores.reset<float>({queries.rows, k});
  parallel_for(
      (queries.rows + kQueriesAtATime - 1) / kQueriesAtATime, [&](int64_t block, int /*slot*/) {
        const int64_t first = block * kQueriesAtATime;
        const int64_t count = std::min(kQueriesAtATime, queries.rows - first);
        std::vector<Best> best;
        best.reserve(count);
        for (int64_t i = 0; i < count; ++i) best.emplace_back(k, left_out(first + i));
        std::vector<float> products(count * kItemsAtATime);
        for (int64_t part = 0; part < parts; ++part) {
          multiply(queries.part(first, 0, count, width), panels[part],
                   {products.data(), kItemsAtATime});
          for (int64_t i = 0; i < count; ++i) {
            best[i].offer(std::span(products).subspan(i * kItemsAtATime, panels[part].columns),
                          part * kItemsAtATime);
          }
        }
        for (int64_t i = 0; i < count; ++i) {
          best[i].write(places.subspan((first + i) * k, k), scores.subspan((first + i) * k, k));
        }
      });
  return top;
}

}  // namespace cleave::math
