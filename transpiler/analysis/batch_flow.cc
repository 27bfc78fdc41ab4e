#include "transpiler/analysis/batch_flow.h"

#include <algorithm>
#include <set>

#include "framework/base/error.h"
#include "framework/ir/prune.h"
#include "framework/ir/structural_ops.h"

namespace cleave {

BatchFlow::BatchFlow(const Program& program, std::span<const Op> forward,
                     const OpRegistry& registry)
    : registry_(&registry), forward_(forward.begin(), forward.end()) {
  for (const Var& var : program.vars()) {
    if (var.type.shape.has_batch()) flows_[var.name] = Flow::kPerSample;
  }
  for (size_t i = 0; i < forward_.size(); ++i) {
    const Op& op = forward_[i];
    Flow flow = Flow::kShared;
    if (op.type == ops::kDrawIds) {
      flow = Flow::kShared;
    } else if (reads(op, Flow::kPerSample)) {
      flow = registry.at(op.type).has(kSumsBatch) ? Flow::kBatchSum : Flow::kOpaque;
    } else if (std::ranges::any_of(
                   op.inputs, [&](const std::string& name) { return of(name) != Flow::kShared; })) {
      // Totals are finished where no table can be read.
      const auto is_table = [&](const std::string& name) { return program.var(name).is_table(); };
      flow = std::ranges::any_of(op.inputs, is_table) ? Flow::kOpaque : Flow::kFinished;
    }
    for (const std::string& output : op.outputs) {
      flows_.try_emplace(output, flow);
      writers_[output] = i;
      const Type& type = program.var(output).type;
      if (flow == Flow::kBatchSum && (type != dense(type.shape) || !type.shape.is_static()))
        unknown_shapes_.insert(output);
    }
  }
}

Flow BatchFlow::of(std::string_view name) const {
  const auto at = flows_.find(name);
  return at == flows_.end() ? Flow::kShared : at->second;
}

const Op* BatchFlow::writer(std::string_view name) const {
  const auto at = writers_.find(name);
  return at == writers_.end() ? nullptr : &forward_[at->second];
}

bool BatchFlow::reads(const Op& op, Flow flow) const {
  return std::ranges::any_of(op.inputs, [&](const std::string& name) { return of(name) == flow; });
}

bool BatchFlow::mixes_samples(const Op& op) const {
  const auto writes = [&](Flow flow) {
    return std::ranges::any_of(op.outputs,
                               [&](const std::string& name) { return of(name) == flow; });
  };
  if (writes(Flow::kOpaque)) return true;
  if (!reads(op, Flow::kPerSample) && !writes(Flow::kPerSample)) return false;
  return registry_->at(op.type).has(kMixesSamples) || reads(op, Flow::kBatchSum) ||
         reads(op, Flow::kFinished) || reads(op, Flow::kOpaque);
}

bool BatchFlow::can_join(const Op& op) const {
  static const std::set<std::string_view> pairing{ops::kPairwiseDot, ops::kInBatchOffsets,
                                                  ops::kSampleIndex, ops::kDrawIds};
  if (registry_->at(op.type).has(kMixesSamples)) return pairing.contains(op.type);
  if (of(op.outputs.at(0)) == Flow::kOpaque) return false;
  Names totals = op.inputs;
  std::erase_if(totals, [&](const std::string& name) { return of(name) == Flow::kPerSample; });
  const Summary summary = summarize(totals);
  return summary.opaque.empty() && std::ranges::none_of(summary.sums, [&](const std::string& sum) {
           return unknown_shapes_.contains(sum);
         });
}

std::string BatchFlow::samples_behind(std::string name) const {
  const auto flow_of = [&](const std::string& input) { return of(input); };
  while (of(name) != Flow::kPerSample) {
    const Names& inputs = writer(name)->inputs;
    const auto direct = std::ranges::find(inputs, Flow::kPerSample, flow_of);
    if (direct != inputs.end()) return *direct;
    name = *std::ranges::find_if(inputs, [](Flow each) { return each != Flow::kShared; }, flow_of);
  }
  return name;
}

Summary BatchFlow::summarize(const Names& results) const {
  Summary summary;
  Names leaves;
  std::set<std::string> seen;
  const auto visit = [&](const auto& self, const std::string& name) -> void {
    if (!seen.insert(name).second) return;
    const Flow flow = of(name);
    if (flow == Flow::kPerSample) fail("'{}' has a value for each sample, not one in all", name);
    if (flow == Flow::kFinished) {
      for (const std::string& input : writer(name)->inputs) self(self, input);
      return;
    }
    leaves.push_back(name);
    (flow == Flow::kBatchSum ? summary.sums
     : flow == Flow::kOpaque ? summary.opaque
                             : summary.shared)
        .push_back(name);
  };
  for (const std::string& name : results) visit(visit, name);
  summary.finishing = ops_needed_for(forward_, results, leaves);
  return summary;
}

}  // namespace cleave
