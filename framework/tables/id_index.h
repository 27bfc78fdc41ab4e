#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace cleave {

// Numbers distinct ids 0, 1, 2, ... in order of first appearance. Any 64-bit id is allowed.
// Made for one batch at a time: it keeps its memory when it is reset.
class IdIndex {
 public:
  // Forgets all ids. It is quickest if at most `expected` distinct ones follow, but it can grow.
  void reset(int64_t expected);
  // The id's number, which is size() - 1 if it is new.
  int64_t insert(int64_t id);
  // The same for many, and faster. The two lists must not overlap.
  void insert(std::span<const int64_t> ids, std::span<int64_t> numbers);

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] std::span<const int64_t> ids() const { return std::span(ids_).first(size_); }

  // The same for lists with padding, which is no id and has the position -1.
  void restart(std::optional<int64_t> padding);
  void find_positions(std::span<const int64_t> ids, std::span<int64_t> positions);
  [[nodiscard]] std::span<const int64_t> distinct() const { return ids().subspan(padded_ ? 1 : 0); }
  // The shard of each distinct id, from the hash that found it.
  [[nodiscard]] std::span<const uint16_t> shards() const {
    return std::span(shards_).first(size_).last(distinct().size());
  }

 private:
  void make_room(int64_t distinct);
  // There must be room for them all.
  void insert_unchecked(std::span<const int64_t> ids, std::span<int64_t> numbers);

  // Open addressing. Four bytes a slot keep a batch's index in cache even when it is mostly empty.
  std::vector<uint32_t> slots_;  // an id's number plus one, or 0
  std::vector<int64_t> ids_;     // as long as there is room for
  std::vector<uint16_t> shards_;
  int64_t size_ = 0;
  bool padded_ = false;
};

// Looks for an id that comes twice, and is quickest if there is none. It keeps its memory.
class RepeatFinder {
 public:
  std::optional<int64_t> find(std::span<const int64_t> ids);

 private:
  // The ids of some logical shards.
  struct alignas(64) Part {
    std::optional<int64_t> find(std::span<const int64_t> ids);

    std::vector<uint32_t> places;
    std::vector<uint32_t> slots;  // the place of the last id with each hash
    IdIndex index;
    std::optional<int64_t> repeat;
  };

  std::vector<Part> parts_;
};

}  // namespace cleave
