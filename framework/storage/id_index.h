#pragma once

#include <cstdint>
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
  // The same for many, and faster.
  void insert(std::span<const int64_t> ids, std::span<int64_t> numbers);

  [[nodiscard]] int64_t size() const;
  [[nodiscard]] std::span<const int64_t> ids() const;
};

}  // namespace cleave
