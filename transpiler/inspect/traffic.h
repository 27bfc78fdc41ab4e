#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "transpiler/plan.h"

namespace cleave {

// What the bytes of a step depend on, and a program does not say.
struct Workload {
  int64_t batch_size = 1024;  // of one trainer
  // The distinct ids of a batch, by the table or parameter that they are looked up in, and for any
  // other. By default no id repeats, and each list has one.
  std::map<std::string, int64_t> distinct_ids;
  std::optional<int64_t> other_distinct_ids;
};

struct Bytes {
  int64_t sent = 0;
  int64_t received = 0;
};

// What one trainer sends and receives in a step, when it knows its next batch.
struct TrafficEstimate {
  Bytes total;
  std::vector<Bytes> by_pserver;
  // Without headers and scalars. A frozen parameter travels only once, so it is not here.
  std::map<std::string, Bytes> by_parameter;
  std::map<std::string, int64_t> distinct_ids;  // as assumed
  int round_trips = 0;
};

TrafficEstimate estimate_traffic(const Plan& plan, const Workload& workload);

}  // namespace cleave
