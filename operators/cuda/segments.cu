#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <limits>

#include "framework/tables/sharding.h"
#include "operators/cuda/launch.h"
#include "operators/cuda/segments.h"

namespace cleave::cuda {
namespace {

// A common id's rows are added up in tiles first, so that no thread has a long way to go.
constexpr int64_t kTile = 64;

// Keys, and the places that they came from.
struct Pairs {
  Pairs(Queue& queue, int64_t count) : count(count), keys(queue, count), origins(queue, count) {
    if (count >= std::numeric_limits<int32_t>::max()) fail("a batch must have under 2^31 ids");
  }

  int64_t count;
  Array<uint32_t> keys;
  Array<int32_t> origins;
};

// Equal keys keep their order. CUB is called first to learn how much working memory it needs.
Pairs sorted_by_key(Queue& queue, const Pairs& given, uint64_t largest_key) {
  Pairs sorted(queue, given.count);
  size_t bytes = 0;
  const auto sort = [&](void* room) {
    check(cub::DeviceRadixSort::SortPairs(
        room, bytes, given.keys.data(), sorted.keys.data(), given.origins.data(),
        sorted.origins.data(), static_cast<int>(given.count), 0,
        static_cast<int>(std::bit_width(largest_key)), queue.stream()));
  };
  sort(nullptr);
  sort(Array<char>(queue, static_cast<int64_t>(bytes) + 1).data());
  return sorted;
}

// For each key below `count`, how many of the sorted keys are at most that.
Tensor find_ends(Queue& queue, const Pairs& sorted, int64_t count) {
  Tensor result = queue.make(DType::kInt64, {count});
  auto* ends = place<int64_t>(queue, result);
  const uint32_t* keys = sorted.keys.data();
  const int64_t size = sorted.count;
  for_each(queue, count, [=] __device__(int64_t key) {
    ends[key] = count_at_most(keys, size, static_cast<uint32_t>(key));
  });
  return result;
}

// A hash table with a slot for each distinct id. A slot holds how far from the end of the list its
// id first appears, or 0. Which slot an id gets depends on timing, but what it holds does not.
struct Firsts {
  [[nodiscard]] __device__ uint32_t insert(int64_t at) const {
    const auto own = static_cast<int32_t>(count - at);
    for (uint64_t slot = mix_bits(ids[at]) & mask;; slot = (slot + 1) & mask) {
      int32_t held = slots[slot];
      if (held == 0) held = atomicCAS(slots + slot, 0, own);
      if (held != 0 && ids[count - held] != ids[at]) continue;
      if (held != 0 && held < own) atomicMax(slots + slot, own);
      return static_cast<uint32_t>(slot);
    }
  }

  const int64_t* ids;
  int64_t count;
  int32_t* slots;
  uint64_t mask;
};

}  // namespace

Numbered number_ids(Queue& queue, const int64_t* ids, int64_t count, std::optional<int64_t> padding,
                    int pservers) {
  Numbered result{queue.make(DType::kInt64, {0}), queue.make(DType::kInt64, {count}), {}};
  if (count == 0) return result;
  const Pairs by_owner(queue, count);
  const auto size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * count)));
  const Array<int32_t> table(queue, size);
  const Array<uint32_t> found(queue, count);
  int32_t* slots = clear(queue, table.data(), size);
  uint32_t* slot_of = found.data();
  const Firsts firsts{ids, count, slots, static_cast<uint64_t>(size - 1)};
  for_each(queue, count, [=] __device__(int64_t i) { slot_of[i] = firsts.insert(i); });

  // Padding and repeats sort last.
  const bool pads = padding.has_value();
  const int64_t padding_id = padding.value_or(0);
  uint32_t* owners = by_owner.keys.data();
  int32_t* origins = by_owner.origins.data();
  for_each(queue, count, [=] __device__(int64_t i) {
    const bool counts = slots[slot_of[i]] == count - i && (!pads || ids[i] != padding_id);
    owners[i] = counts ? owner_of(ids[i], pservers) : pservers;
    origins[i] = static_cast<int32_t>(i);
  });
  const Pairs sorted = sorted_by_key(queue, by_owner, pservers);
  result.ends = find_ends(queue, sorted, pservers);

  result.distinct = queue.make(DType::kInt64, {result.ends.read<int64_t>().back()});
  auto* distinct = place<int64_t>(queue, result.distinct);
  auto* positions = place<int64_t>(queue, result.positions);
  const int32_t* order = sorted.origins.data();
  for_each(queue, result.distinct.size(), [=] __device__(int64_t number) {
    distinct[number] = ids[order[number]];
    slots[slot_of[order[number]]] = static_cast<int32_t>(number);
  });
  for_each(queue, count, [=] __device__(int64_t i) {
    positions[i] = pads && ids[i] == padding_id ? -1 : slots[slot_of[i]];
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
  const Pairs given(queue, count);
  uint32_t* shifted = given.keys.data();
  int32_t* places = given.origins.data();
  for_each(queue, count, [=] __device__(int64_t i) {
    shifted[i] = static_cast<uint32_t>(positions[i] + 1);
    places[i] = static_cast<int32_t>(i);
  });
  const Pairs sorted = sorted_by_key(queue, given, rows);
  const uint32_t* keys = sorted.keys.data();
  const int32_t* origins = sorted.origins.data();
  Tensor bounds = find_ends(queue, sorted, rows + 1);
  const int64_t* starts = place<int64_t>(queue, bounds);

  // Tiles count from their row's start, so that a sum does not depend on the order of the rows.
  // Each covers one multiple of kTile, which numbers it.
  const int64_t tile_count = (count + kTile - 1) / kTile;
  const Array<float> tile_sums(queue, tile_count * width);
  float* tiles = tile_sums.data();
  for_each(queue, tile_count * width, [=] __device__(int64_t i) {
    const int64_t covered = i / width * kTile;
    const uint32_t key = keys[covered];
    if (key == 0) return;
    const int64_t first = covered - ((covered - starts[key - 1]) % kTile);
    if (first + kTile > starts[key]) return;
    float sum = 0;
    for (int64_t at = first; at < first + kTile; ++at)
      sum += from[(origins[at] * width) + (i % width)];
    tiles[i] = sum;
  });
  for_each(queue, rows * width, [=] __device__(int64_t i) {
    const int64_t column = i % width;
    const int64_t end = starts[(i / width) + 1];
    int64_t at = starts[i / width];
    float sum = 0;
    for (; at + kTile <= end; at += kTile)
      sum += tiles[((at + kTile - 1) / kTile * width) + column];
    for (; at < end; ++at) sum += from[(origins[at] * width) + column];
    out[i] = sum;
  });
}

}  // namespace cleave::cuda
