#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace cleave {

// Counts the steps that have held each id which has no row yet.
//
// Each logical shard remembers a bounded number of ids, and forgets the one that it saw longest
// ago. So what is forgotten does not depend on how the shards are dealt to pservers. Threads can
// work on different shards at once.
class Admission {
 public:
  static constexpr size_t kIdsPerShard = 128;

  explicit Admission(bool is_used);

  // Adds to the id's count, and returns the sum.
  int64_t add(int64_t id, int64_t steps);
  void forget(int64_t id);
  // Adding the counts again in this order gives the same state.
  void for_each(const std::function<void(int64_t id, int64_t steps)>& visit) const;
  // The same for what has changed since the last call, or for all. The ids that were forgotten
  // since then come first in their shard, with a count of 0.
  void take_changes(bool all, const std::function<void(int64_t id, int64_t steps)>& visit);

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  struct Counter {
    int64_t id;
    int64_t steps : 62;
    bool was_taken : 1;  // by the last take_changes, with this count or another
    bool has_changed : 1;
  };
  using Shard = std::vector<Counter>;  // with the last seen last

  void drop(Shard& shard, Shard::iterator counter);

  std::vector<Shard> shards_;
  // For each shard, those that were taken and have gone. It is empty until any is taken.
  std::vector<std::vector<int64_t>> forgotten_;
  std::atomic<size_t> size_ = 0;
  std::atomic<size_t> bytes_;
};

}  // namespace cleave
