#include "framework/tables/admission.h"

#include <algorithm>

#include "framework/tables/sharding.h"

namespace cleave {

int64_t Admission::take(int64_t id) {
  std::vector<Counter>& shard = shards_[shard_of(id)];
  const auto at = std::ranges::find(shard, id, &Counter::id);
  if (at == shard.end()) return 0;
  const int64_t steps = at->steps;
  shard.erase(at);
  --size_;
  return steps;
}

int64_t Admission::add(int64_t id, int64_t steps) {
  if (shards_.empty()) {
    shards_.resize(kLogicalShards);
    bytes_ = shards_.size() * sizeof(decltype(shards_)::value_type);
  }
  steps += take(id);
  std::vector<Counter>& shard = shards_[shard_of(id)];
  if (shard.size() == kIdsPerShard) take(shard.front().id);
  const size_t capacity = shard.capacity();
  shard.push_back({id, steps});
  bytes_ += (shard.capacity() - capacity) * sizeof(Counter);
  ++size_;
  return steps;
}

void Admission::forget(int64_t id) {
  if (size_ > 0) take(id);
}

void Admission::for_each(const std::function<void(int64_t id, int64_t steps)>& visit) const {
  for (const std::vector<Counter>& shard : shards_) {
    for (const Counter& counter : shard) visit(counter.id, counter.steps);
  }
}

}  // namespace cleave
