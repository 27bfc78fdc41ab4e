#include "framework/runtime/profile.h"

#include <algorithm>
#include <map>

#include "framework/runtime/kernel_context.h"

namespace cleave {
namespace {

double seconds_since(Profile::Clock::time_point start) {
  return std::chrono::duration<double>(Profile::Clock::now() - start).count();
}

double bytes_in(const Value& value) {
  return static_cast<double>(value.data.size() * size_of(value.data.dtype()));
}

// A view moves nothing, and of a list of rows only some are read.
double bytes_moved(KernelContext& op) {
  double bytes = 0;
  for (int i = 0; i < op.outputs(); ++i) {
    if (!op.output(i).data.buffer().has_other_references()) bytes += bytes_in(op.output(i));
  }
  if (bytes == 0 && op.outputs() > 0) return 0;
  for (int i = 0; i < op.inputs(); ++i) {
    if (!op.options().tile_start || op.input_var(i).type.shape.has_batch())
      bytes += bytes_in(op.input(i));
  }
  return bytes;
}

void add_cost(OpCost& total, const OpCost& cost, double stretch = 1) {
  total = {cost.op, cost.output, total.seconds + (cost.seconds * stretch), total.flops + cost.flops,
           total.bytes + cost.bytes};
}

}  // namespace

void Profile::add(const Op& op, const OpDef& def, KernelContext& context, Clock::time_point start) {
  const double seconds = seconds_since(start);
  const std::scoped_lock lock(mutex_);
  OpCost& cost = costs_[&op];
  if (cost.op.empty()) cost = {op.type, op.outputs.empty() ? "" : op.outputs[0]};
  cost.seconds += seconds;
  cost.bytes += bytes_moved(context);
  if (def.multiplications != nullptr)
    cost.flops += 2 * static_cast<double>(def.multiplications(context));
}

void Profile::add(const Profile& together, Clock::time_point start) {
  const double seconds = seconds_since(start);
  const std::scoped_lock lock(mutex_, together.mutex_);
  double total = 0;
  for (const auto& [op, cost] : together.costs_) total += cost.seconds;
  for (const auto& [op, cost] : together.costs_)
    add_cost(costs_[op], cost, total > 0 ? seconds / total : 0);
}

std::vector<OpCost> Profile::costs() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::pair<std::string, std::string>, OpCost> named;
  for (const auto& [op, cost] : costs_) add_cost(named[{cost.op, cost.output}], cost);
  std::vector<OpCost> sorted;
  sorted.reserve(named.size());
  for (const auto& [name, cost] : named) sorted.push_back(cost);
  std::ranges::stable_sort(sorted, std::greater(), &OpCost::seconds);
  return sorted;
}

}  // namespace cleave
