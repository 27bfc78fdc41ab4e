#include "framework/tables/id_index.h"

#include <algorithm>
#include <bit>

#include "framework/base/error.h"
#include "framework/base/simd.h"
#include "framework/base/thread_pool.h"
#include "framework/tables/sharding.h"

namespace cleave {
namespace {

constexpr int64_t kSlotsPerId = 4;
constexpr int64_t kLeastRoom = 16;
constexpr size_t kSmallRoom = 4096;
constexpr int64_t kMostIds = int64_t{1} << 31;

}  // namespace

void IdIndex::reset(int64_t expected) {
  size_ = 0;
  make_room(expected);
}

// Padding takes number 0, so that counting from the next gives it -1 without a branch.
void IdIndex::restart(std::optional<int64_t> padding) {
  reset(size_);
  padded_ = padding.has_value();
  if (padding) insert(*padding);
}

void IdIndex::find_positions(std::span<const int64_t> ids, std::span<int64_t> positions) {
  insert(ids, positions);
  if (!padded_) return;
  for (int64_t& position : positions) --position;
}

void IdIndex::make_room(int64_t distinct) {
  if (distinct > kMostIds) fail("a batch can have at most {} distinct ids", kMostIds);
  const size_t room = std::bit_ceil<uint64_t>(std::max(distinct, kLeastRoom));
  ids_.resize(room);
  shards_.resize(room);
  // While they fit in cache, emptier slots spare more in collisions than they cost.
  slots_.assign(room * kSlotsPerId * (room <= kSmallRoom ? 2 : 1), 0);
  const size_t mask = slots_.size() - 1;
  for (int64_t number = 0; number < size_; ++number) {
    size_t at = mix_bits(ids_[number]) & mask;
    while (slots_[at] != 0) at = (at + 1) & mask;
    slots_[at] = number + 1;
  }
}

int64_t IdIndex::insert(int64_t id) {
  int64_t number = 0;
  insert({&id, 1}, {&number, 1});
  return number;
}

void IdIndex::insert(std::span<const int64_t> ids, std::span<int64_t> numbers) {
  while (!ids.empty()) {
    if (size_ == std::ssize(ids_)) make_room(2 * size_);
    const size_t count = std::min(ids.size(), ids_.size() - size_);
    insert_unchecked(ids.first(count), numbers);
    ids = ids.subspan(count);
    numbers = numbers.subspan(count);
  }
}

void IdIndex::insert_unchecked(std::span<const int64_t> ids, std::span<int64_t> numbers) {
  const size_t mask = slots_.size() - 1;
  uint32_t* const slots = slots_.data();
  int64_t* const known = ids_.data();
  uint16_t* const shards = shards_.data();
  auto size = static_cast<uint32_t>(size_);
  vectorized([ids, hashes = numbers.data()] {
    for (size_t i = 0; i < ids.size(); ++i) hashes[i] = static_cast<int64_t>(mix_bits(ids[i]));
  });
  for (size_t i = 0; i < ids.size(); ++i) {
    const int64_t id = ids[i];
    // Whether an id is new cannot be predicted. So it is appended in any case, an empty slot stands
    // for that last entry, and only a collision takes a branch.
    known[size] = id;
    const uint64_t hash = numbers[i];
    shards[size] = shard_of_hash(hash);
    for (size_t at = hash & mask;; at = (at + 1) & mask) {
      const uint32_t number = std::min(slots[at] - 1, size);
      if (known[number] != id) continue;
      slots[at] = number + 1;
      numbers[i] = number;
      size += static_cast<uint32_t>(number == size);
      break;
    }
  }
  size_ = size;
}

std::optional<int64_t> RepeatFinder::find(std::span<const int64_t> ids) {
  constexpr int64_t kLeastPart = 2048;
  if (std::ssize(ids) > kMostIds) fail("a batch can have at most {} distinct ids", kMostIds);
  const int count = parts_for(std::ssize(ids) / kLeastPart);
  if (std::ssize(parts_) < count) parts_.resize(count);
  parallel_parts(count, [&](int number) {
    Part& part = parts_[number];
    select_part(ids, {number, count}, part.places);
    part.repeat = part.find(ids);
  });
  const auto used = std::span(parts_).first(count);
  const auto found =
      std::ranges::find_if(used, [](const Part& part) { return part.repeat.has_value(); });
  return found == used.end() ? std::nullopt : found->repeat;
}

// An id that keeps its slot has no repeat after it. So only the few others need a closer look.
std::optional<int64_t> RepeatFinder::Part::find(std::span<const int64_t> ids) {
  const int bits = std::bit_width(places.size() * kSlotsPerId) + static_cast<int>(places.empty());
  // No slot is read before it is written, so none is cleared.
  slots.resize(std::max(slots.size(), size_t{1} << bits));
  const auto slot_of = [all = slots.data(), shift = 64 - bits](int64_t id) -> uint32_t& {
    return all[static_cast<uint64_t>(id) * kGoldenRatio >> shift];
  };
  for (const uint32_t i : places) slot_of(ids[i]) = i;
  uint32_t* end = places.data();
  for (const uint32_t i : places) {
    *end = i;
    end += static_cast<int>(slot_of(ids[i]) != i);
  }
  index.reset(end - places.data());
  for (const uint32_t i : std::span(places.data(), end)) {
    const int64_t id = ids[i];
    const int64_t known = index.size();
    if (ids[slot_of(id)] == id || index.insert(id) < known) return id;
  }
  return std::nullopt;
}

}  // namespace cleave
