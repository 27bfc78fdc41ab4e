#include "rpc/client/replica_merge.h"

#include <bit>

#include "framework/base/thread_pool.h"
#include "framework/ir/roles.h"

namespace cleave {

void ReplicaMerge::merge_pushes(std::span<Outbox> outboxes) {
  if (outboxes[0].sends.empty() || outboxes[0].phase.starts_with(kReducePhase)) return;
  for (size_t trainer = first_trainer_; !outboxes.empty();) {
    size_t count = std::bit_floor(outboxes.size());
    while (trainer % count != 0) count /= 2;
    if (count > 1) merge_group(outboxes.first(count));
    outboxes = outboxes.subspan(count);
    trainer += count;
  }
}

// All replicas send alike. A name with no trainer's number in it has the same value from each.
void ReplicaMerge::merge_group(std::span<Outbox> outboxes) {
  std::vector<Outbox::Send>& own = outboxes[0].sends;
  std::vector<float> weights;
  if (own[0].name->starts_with(kWeightVar)) {
    for (const Outbox& outbox : outboxes)
      weights.push_back(outbox.sends[0].value.data.item<float>());
  }
  const auto merge = [&](int64_t place, int slot) {
    const std::string& name = *own[place].name;
    if (name == *outboxes[1].sends[place].name) return;
    std::vector<const Value*> terms;
    for (const Outbox& outbox : outboxes) terms.push_back(&outbox.sends[place].value);
    const bool is_weighted = !name.starts_with(kWeightVar) && is_weighted_(name);
    Value merged;
    mergers_[slot].merge(terms, is_weighted ? std::span(weights) : std::span<float>(), merged);
    own[place].value = std::move(merged);
  };
  mergers_.resize(parallel_threads());
  // With few pservers, the threads do better to share each gradient.
  if (std::ssize(own) >= int64_t{8} * parallel_threads()) {
    parallel_for(std::ssize(own), merge);
  } else {
    for (int64_t place = 0; place < std::ssize(own); ++place) merge(place, 0);
  }
  for (Outbox& outbox : outboxes.subspan(1)) outbox.sends.clear();
}

}  // namespace cleave
