#include "framework/tables/admission.h"

#include <algorithm>
#include <span>
#include <utility>

#include "framework/tables/sharding.h"

namespace cleave {

Admission::Admission(bool is_used)
    : shards_(is_used ? kLogicalShards : 0),
      bytes_(shards_.size() * sizeof(decltype(shards_)::value_type)) {}

void Admission::drop(Shard& shard, Shard::iterator counter) {
  if (counter->was_taken) forgotten_[shard_of(counter->id)].push_back(counter->id);
  shard.erase(counter);
}

int64_t Admission::add(int64_t id, int64_t steps) {
  Shard& shard = shards_[shard_of(id)];
  bool was_taken = false;
  if (const auto at = std::ranges::find(shard, id, &Counter::id); at != shard.end()) {
    steps += at->steps;
    was_taken = at->was_taken;
    shard.erase(at);
  } else if (shard.size() == kIdsPerShard) {
    drop(shard, shard.begin());
  } else {
    ++size_;
  }
  const size_t capacity = shard.capacity();
  shard.push_back({id, steps, was_taken, true});
  if (shard.capacity() > capacity) bytes_ += (shard.capacity() - capacity) * sizeof(Counter);
  return steps;
}

void Admission::forget(int64_t id) {
  if (shards_.empty()) return;
  Shard& shard = shards_[shard_of(id)];
  const auto at = std::ranges::find(shard, id, &Counter::id);
  if (at == shard.end()) return;
  drop(shard, at);
  --size_;
}

void Admission::for_each(const std::function<void(int64_t id, int64_t steps)>& visit) const {
  for (const Shard& shard : shards_) {
    for (const Counter& counter : shard) visit(counter.id, counter.steps);
  }
}

void Admission::take_changes(bool all,
                             const std::function<void(int64_t id, int64_t steps)>& visit) {
  forgotten_.resize(shards_.size());
  for (size_t number = 0; Shard& shard : shards_) {
    for (const int64_t id : std::exchange(forgotten_[number++], {})) {
      if (!all) visit(id, 0);
    }
    auto first = all ? shard.begin() : shard.end();
    while (first != shard.begin() && std::prev(first)->has_changed) --first;
    for (Counter& counter : std::span(first, shard.end())) {
      visit(counter.id, counter.steps);
      counter.was_taken = true;
      counter.has_changed = false;
    }
  }
}

}  // namespace cleave
