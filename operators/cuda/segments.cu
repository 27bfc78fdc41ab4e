#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <utility>

#include "operators/cuda/launch.h"
#include "operators/cuda/segments.h"

namespace cleave::cuda {
namespace {

// A common id's rows are added up in tiles first, so that no thread has a long way to go.
constexpr int64_t kTile = 64;

// CUB is called once to learn how much working memory it needs, and again with that.
template <typename Call>
void run_cub(Queue& queue, Call call) {
  size_t bytes = 0;
  check(call(nullptr, bytes));
  const Array<char> room(queue, static_cast<int64_t>(bytes) + 1);
  check(call(room.data(), bytes));
}

struct Sorted {
  Array<uint64_t> keys;
  Array<int32_t> origins;  // rising among equal keys
};

// The keys are the ids plus one, of which only the low bits may be set.
Sorted sort(Queue& queue, const int64_t* ids, int64_t count, int bits) {
  if (count >= std::numeric_limits<int32_t>::max()) fail("a batch must have under 2^31 ids");
  const Sorted given{{queue, count}, {queue, count}};
  Sorted sorted{{queue, count}, {queue, count}};
  uint64_t* keys = given.keys.data();
  int32_t* origins = given.origins.data();
  for_each(queue, count, [=] __device__(int64_t i) {
    keys[i] = static_cast<uint64_t>(ids[i]) + 1;
    origins[i] = static_cast<int32_t>(i);
  });
  run_cub(queue, [&](void* room, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(room, bytes, keys, sorted.keys.data(), origins,
                                           sorted.origins.data(), static_cast<int>(count), 0, bits,
                                           queue.stream());
  });
  return sorted;
}

// Where each id first appears; `count` for padding.
Array<int32_t> find_firsts(Queue& queue, const int64_t* ids, int64_t count,
                           std::optional<int64_t> padding) {
  const Sorted sorted = sort(queue, ids, count, 64);
  const uint64_t* keys = sorted.keys.data();
  const int32_t* origins = sorted.origins.data();
  const bool pads = padding.has_value();
  const int64_t padding_id = padding.value_or(0);
  Array<int32_t> firsts(queue, count);
  int32_t* first = firsts.data();
  for_each(queue, count, [=] __device__(int64_t i) {
    const int64_t head = keys[i] == 0 ? 0 : count_at_most(keys, i, keys[i] - 1);
    const int32_t origin = origins[i];
    first[origin] = pads && ids[origin] == padding_id ? static_cast<int32_t>(count) : origins[head];
  });
  return firsts;
}

}  // namespace

Numbered number_ids(Queue& queue, const int64_t* ids, int64_t count,
                    std::optional<int64_t> padding) {
  Numbered result{queue.make(DType::kInt64, {0}), queue.make(DType::kInt64, {count})};
  if (count == 0) return result;
  const Array<int32_t> firsts = find_firsts(queue, ids, count, padding);
  const int32_t* first = firsts.data();
  const Array<int32_t> running(queue, count);
  int32_t* seen = running.data();  // the distinct ids up to each place
  for_each(queue, count, [=] __device__(int64_t i) { seen[i] = first[i] == i ? 1 : 0; });
  run_cub(queue, [&](void* room, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(room, bytes, seen, seen, static_cast<int>(count),
                                         queue.stream());
  });
  const Array<int32_t> total(queue, 1);
  queue.copy(total.data(), seen + count - 1, sizeof(int32_t));

  result.distinct = queue.make(DType::kInt64, {total.first()});
  auto* distinct = place<int64_t>(queue, result.distinct);
  auto* positions = place<int64_t>(queue, result.positions);
  for_each(queue, count, [=] __device__(int64_t i) {
    positions[i] = first[i] == count ? -1 : seen[first[i]] - 1;
    if (first[i] == i) distinct[positions[i]] = ids[i];
  });
  Queue::note_positions(result.positions, result.distinct.size());
  return result;
}

void sum_by_position(Queue& queue, float* out, int64_t rows, int64_t width,
                     const int64_t* positions, int64_t count, const float* from) {
  if (rows == 0 || count == 0) {
    clear(queue, out, rows * width);
    return;
  }
  const Sorted sorted =
      sort(queue, positions, count, static_cast<int>(std::bit_width(static_cast<uint64_t>(rows))));
  const uint64_t* keys = sorted.keys.data();
  const int32_t* origins = sorted.origins.data();
  const Array<int64_t> bounds(queue, rows + 1);
  int64_t* starts = bounds.data();
  for_each(queue, rows + 1, [=] __device__(int64_t row) {
    starts[row] = count_at_most(keys, count, static_cast<uint64_t>(row));
  });

  const Array<float> tile_sums(queue, count / kTile * width);
  float* tiles = tile_sums.data();
  for_each(queue, count / kTile * width, [=] __device__(int64_t i) {
    const int64_t first = i / width * kTile;
    if (keys[first] != keys[first + kTile - 1]) return;
    float sum = 0;
    for (int64_t at = first; at < first + kTile; ++at)
      sum += from[(origins[at] * width) + (i % width)];
    tiles[i] = sum;
  });
  for_each(queue, rows * width, [=] __device__(int64_t i) {
    const int64_t column = i % width;
    const int64_t end = starts[(i / width) + 1];
    float sum = 0;
    for (int64_t at = starts[i / width]; at < end;) {
      const bool whole = at % kTile == 0 && at + kTile <= end;
      sum += whole ? tiles[(at / kTile * width) + column] : from[(origins[at] * width) + column];
      at += whole ? kTile : 1;
    }
    out[i] = sum;
  });
}

}  // namespace cleave::cuda
