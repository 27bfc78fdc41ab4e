#include "transpiler/inspect/traffic.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "framework/base/error.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/analysis/analysis.h"
#include "transpiler/inspect/transfers.h"

namespace cleave {
namespace {

// The usual sizes of what rpc/wire/wire.proto puts around the values.
constexpr Bytes kMessageHeaders{.sent = 30, .received = 25};
constexpr int64_t kValueHeaderBytes = 8;
constexpr int64_t kNameHeaderBytes = 2;
constexpr int64_t kIdBytes = sizeof(int64_t);
constexpr int64_t kMostIds = int64_t{1} << 32;

void check_count(const char* option, int64_t count) {
  if (count < 0 || count > kMostIds) fail("{} must be from 0 to 2^32, not {}", option, count);
}

double elements_in_batch(const Shape& shape, int64_t batch_size) {
  double count = 1;
  for (const int64_t length : shape) {
    count *= static_cast<double>(length == kBatch ? batch_size : length == kDynamic ? 1 : length);
  }
  return count;
}

std::map<std::string, int64_t> assume_distinct_ids(const Program& source,
                                                   const Workload& workload) {
  std::map<std::string, std::set<std::string>> ids_by_parameter;
  for (const Op& op : source.ops(kForwardBlock)) {
    if (op.type != ops::kLookup || source.var(op.inputs[0]).role != Role::kParameter) continue;
    ids_by_parameter[op.inputs[0]].insert(op.inputs[1]);
  }
  for (const auto& [name, count] : workload.distinct_ids) {
    check_count("distinct_ids", count);
    if (!ids_by_parameter.contains(name)) fail("distinct_ids: no lookup reads '{}'", name);
  }
  std::map<std::string, int64_t> distinct = workload.distinct_ids;
  for (const auto& [name, all_ids] : ids_by_parameter) {
    double count = 0;
    for (const std::string& ids : all_ids) {
      count += elements_in_batch(source.var(ids).type.shape, workload.batch_size);
    }
    const int64_t bound = source.var(name).type.shape[0];
    const int64_t most = workload.other_distinct_ids.value_or(std::min<double>(count, kMostIds));
    distinct.try_emplace(name, bound < 0 ? most : std::min(most, bound));
  }
  return distinct;
}

class Estimator {
 public:
  Estimator(const Plan& plan, const Workload& workload)
      : analysis_(&plan.analysis()), trainer_(plan.trainer_program(0)) {
    all_samples_ = workload.batch_size * plan.options().trainers;
    traffic_.by_pserver.resize(plan.options().pservers);
    traffic_.distinct_ids = assume_distinct_ids(plan.source(), workload);
  }

  TrafficEstimate estimate() && {
    const std::vector<Transfer> transfers = transfers_of(trainer_);
    for (const Transfer& transfer : transfers) {
      if (transfer.kind == Transfer::kPrefetch) ++prefetches_[transfer.name];
    }
    for (const auto& [parameter, slices] : analysis_->layout) {
      for (const Slice& slice : slices) parameter_of_slice_[slice.name()] = parameter;
    }
    std::set<std::pair<int, int64_t>> requests;
    for (const Transfer& transfer : transfers) {
      if (transfer.frozen) continue;
      add(transfer);
      if (!requests.emplace(transfer.round_trip, transfer.pserver).second) continue;
      add(transfer, "", kMessageHeaders);
      traffic_.round_trips = std::max(traffic_.round_trips, transfer.round_trip + 1);
    }
    return std::move(traffic_);
  }

 private:
  void add(const Transfer& transfer, const std::string& parameter, Bytes bytes) {
    const auto add_to = [&](Bytes& sum) {
      sum.sent += bytes.sent;
      sum.received += bytes.received;
    };
    add_to(traffic_.total);
    add_to(traffic_.by_pserver[transfer.pserver]);
    if (!parameter.empty()) add_to(traffic_.by_parameter[parameter]);
  }

  void add(const Transfer& transfer) {
    Type type = trainer_.var(transfer.value).type;
    if (transfer.kind != Transfer::kPrefetch && type.kind == VarKind::kDense &&
        !type.shape.is_static())
      type.shape = type.shape.with_rows(all_samples_);
    const int64_t name = std::ssize(transfer.name) + kNameHeaderBytes;
    if (transfer.kind == Transfer::kSend) {
      const std::string parameter = parameter_of_gradient(transfer.name);
      add(transfer, "", {.sent = name + kValueHeaderBytes});
      add(transfer, parameter, {.sent = bytes_of_gradient(parameter, type)});
    } else if (transfer.kind == Transfer::kRecv) {
      add(transfer, "", {.sent = name, .received = kValueHeaderBytes});
      add(transfer, parameter_of_slice_[transfer.name], {.received = bytes_of(type)});
    } else {
      const double share = 1.0 / prefetches_[transfer.name];
      const int64_t id_bytes = ids_sent_.insert(transfer.ids).second ? kIdBytes : 0;
      add(transfer, "", {.sent = name + kValueHeaderBytes, .received = kValueHeaderBytes});
      add(transfer, transfer.name,
          {.sent = for_each_id(transfer.name, share, id_bytes),
           .received = for_each_id(transfer.name, share, row_bytes(type))});
    }
  }

  static int64_t row_bytes(const Type& type) { return bytes_of(dense(type.shape.with_rows(1))); }

  // Empty if the value is no gradient.
  static std::string parameter_of_gradient(const std::string& name) {
    const size_t end = name.rfind(grad_name(""));
    return end == std::string::npos ? "" : name.substr(0, end);
  }

  [[nodiscard]] int64_t for_each_id(const std::string& parameter, double share,
                                    int64_t bytes) const {
    const auto ids = traffic_.distinct_ids.find(parameter);
    if (ids == traffic_.distinct_ids.end()) return 0;
    return std::llround(static_cast<double>(ids->second) * share * static_cast<double>(bytes));
  }

  int64_t bytes_of_gradient(const std::string& parameter, const Type& type) {
    if (type.kind != VarKind::kSparseRows) return bytes_of(type);
    const Var& whole = analysis_->source.var(parameter);
    if (!whole.is_table()) {
      const double share =
          static_cast<double>(type.shape[0]) / static_cast<double>(whole.type.shape[0]);
      return for_each_id(parameter, share, kIdBytes + row_bytes(type));
    }
    // A push refers to the ids of its prefetch, if it has just one.
    const int pservers = analysis_->options.pservers;
    const int64_t id_bytes = prefetches_[parameter] == pservers ? 0 : kIdBytes;
    return for_each_id(parameter, 1.0 / pservers, id_bytes + row_bytes(type));
  }

  const Analysis* analysis_;
  Program trainer_;
  int64_t all_samples_ = 0;
  std::map<std::string, int> prefetches_;
  std::map<std::string, std::string> parameter_of_slice_;
  std::set<std::string> ids_sent_;  // a list travels once, whatever the tables that use it
  TrafficEstimate traffic_;
};

}  // namespace

TrafficEstimate estimate_traffic(const Plan& plan, const Workload& workload) {
  check_count("batch_size", workload.batch_size);
  check_count("distinct_ids", workload.other_distinct_ids.value_or(0));
  return Estimator(plan, workload).estimate();
}

}  // namespace cleave
