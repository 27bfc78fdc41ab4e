#pragma once

#include <chrono>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "framework/ir/op_def.h"

namespace cleave {

// What the runs of one op took and did.
struct OpCost {
  std::string op;      // its type
  std::string output;  // the name of its first, if it has one
  double seconds = 0;
  double flops = 0;  // of a product, as if nothing were factored or skipped
  double bytes = 0;  // read and written
};

// Adds up the costs of ops. Thread-safe.
class Profile {
 public:
  using Clock = std::chrono::steady_clock;

  // For a kernel that has just ended.
  void add(const Op& op, const OpDef& def, KernelContext& context, Clock::time_point start);
  // Adds the costs of ops that ran side by side since `start`. They share that time.
  void add(const Profile& together, Clock::time_point start);

  // The slowest first. Those of one name, as in several replicas, are one.
  [[nodiscard]] std::vector<OpCost> costs() const;

 private:
  mutable std::mutex mutex_;
  std::unordered_map<const Op*, OpCost> costs_;
};

}  // namespace cleave
