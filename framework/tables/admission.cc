#include "framework/tables/admission.h"

#include <algorithm>

#include "framework/tables/sharding.h"

namespace cleave {

Admission::Admission(bool is_used)
    : shards_(is_used ? kLogicalShards : 0),
      bytes_(shards_.size() * sizeof(decltype(shards_)::value_type)) {}

int64_t Admission::add(int64_t id, int64_t steps) {
  std::vector<Counter>& shard = shards_[shard_of(id)];
  if (const auto at = std::ranges::find(shard, id, &Counter::id); at != shard.end()) {
    steps += at->steps;
    shard.erase(at);
  } else if (shard.size() == kIdsPerShard) {
    shard.erase(shard.begin());
  } else {
    ++size_;
  }
  const size_t capacity = shard.capacity();
  shard.push_back({id, steps});
  if (shard.capacity() > capacity) bytes_ += (shard.capacity() - capacity) * sizeof(Counter);
  return steps;
}

void Admission::forget(int64_t id) {
  if (shards_.empty()) return;
  size_ -= std::erase_if(shards_[shard_of(id)], [&](const Counter& one) { return one.id == id; });
}

void Admission::for_each(const std::function<void(int64_t id, int64_t steps)>& visit) const {
  for (const std::vector<Counter>& shard : shards_) {
    for (const Counter& counter : shard) visit(counter.id, counter.steps);
  }
}

}  // namespace cleave
