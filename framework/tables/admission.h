#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace cleave {

// Counts the steps that have held each id which has no row yet.
//
// Each logical shard remembers a bounded number of ids, and forgets the one that it saw longest
// ago. So what is forgotten does not depend on how the shards are dealt to pservers.
class Admission {
 public:
  static constexpr size_t kIdsPerShard = 128;

  // Adds to the id's count, and returns the sum.
  int64_t add(int64_t id, int64_t steps);
  void forget(int64_t id);
  // Adding the counts again in this order gives the same state.
  void for_each(const std::function<void(int64_t id, int64_t steps)>& visit) const;

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  struct Counter {
    int64_t id;
    int64_t steps;
  };

  // Removes the id, and returns its count.
  int64_t take(int64_t id);

  std::vector<std::vector<Counter>> shards_;  // each with the last seen last
  size_t size_ = 0;
  size_t bytes_ = 0;
};

}  // namespace cleave
