#include "framework/tables/admission.h"

#include <algorithm>
#include <span>
#include <utility>

#include "framework/tables/sharding.h"

namespace cleave {

Admission::Admission(bool is_used)
    : shards_(is_used ? kLogicalShards : 0),
      bytes_(shards_.size() * sizeof(decltype(shards_)::value_type)) {}

void Admission::drop(Shard& shard, std::vector<Counter>::iterator counter) {
  if (counter->was_taken) shard.forgotten.push_back(counter->id);
  shard.counters.erase(counter);
}

int64_t Admission::add(int64_t id, int64_t steps) {
  Shard& shard = shards_[shard_of(id)];
  std::vector<Counter>& counters = shard.counters;
  bool was_taken = false;
  if (const auto at = std::ranges::find(counters, id, &Counter::id); at != counters.end()) {
    steps += at->steps;
    was_taken = at->was_taken;
    counters.erase(at);
  } else if (counters.size() == kIdsPerShard) {
    drop(shard, counters.begin());
  } else {
    ++size_;
  }
  const size_t capacity = counters.capacity();
  counters.push_back({id, steps, was_taken, true});
  if (counters.capacity() > capacity) bytes_ += (counters.capacity() - capacity) * sizeof(Counter);
  return steps;
}

void Admission::forget(int64_t id) {
  if (shards_.empty()) return;
  Shard& shard = shards_[shard_of(id)];
  const auto at = std::ranges::find(shard.counters, id, &Counter::id);
  if (at == shard.counters.end()) return;
  drop(shard, at);
  --size_;
}

void Admission::for_each(const std::function<void(int64_t id, int64_t steps)>& visit) const {
  for (const Shard& shard : shards_) {
    for (const Counter& counter : shard.counters) visit(counter.id, counter.steps);
  }
}

void Admission::take_changes(bool all,
                             const std::function<void(int64_t id, int64_t steps)>& visit) {
  for (Shard& shard : shards_) {
    for (const int64_t id : std::exchange(shard.forgotten, {})) {
      if (!all) visit(id, 0);
    }
    auto first = all ? shard.counters.begin() : shard.counters.end();
    while (first != shard.counters.begin() && std::prev(first)->has_changed) --first;
    for (Counter& counter : std::span(first, shard.counters.end())) {
      visit(counter.id, counter.steps);
      counter.was_taken = true;
      counter.has_changed = false;
    }
  }
}

}  // namespace cleave
