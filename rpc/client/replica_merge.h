#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "framework/runtime/merge.h"
#include "rpc/client/rpc_ops.h"

namespace cleave {

// Does the part of a sync step's merging that needs only one process's replicas, so that less
// travels. The pservers then get the same bits: see Merger.
class ReplicaMerge {
 public:
  // The replicas are the trainers from `first_trainer` on. `is_weighted` is asked about the names
  // under which they send.
  ReplicaMerge(int first_trainer, std::function<bool(const std::string& name)> is_weighted)
      : first_trainer_(first_trainer), is_weighted_(std::move(is_weighted)) {}

  // Leaves each result in the outbox of the first replica that it covers.
  void merge_pushes(std::span<Outbox> outboxes);

 private:
  void merge_group(std::span<Outbox> outboxes);

  int first_trainer_;
  std::function<bool(const std::string& name)> is_weighted_;
  std::vector<Merger> mergers_;  // one for each thread
};

}  // namespace cleave
