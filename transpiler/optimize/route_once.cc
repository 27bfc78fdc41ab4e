#include <map>

#include "framework/ir/structural_ops.h"
#include "transpiler/optimize/passes.h"

namespace cleave::optimize_passes {

Program route_once(Program program, const Names& /*fetch*/, const OpRegistry& /*registry*/) {
  // For each list of distinct ids, and for the sparse rows that have it as their ids.
  std::map<std::string, Op*> deduplicates;
  for (Block& block : program.blocks) {
    for (Op& op : block.ops) {
      if (op.type == ops::kDeduplicate) deduplicates[op.outputs[0]] = &op;
      const auto found = op.inputs.empty() ? deduplicates.end() : deduplicates.find(op.inputs[0]);
      if (found == deduplicates.end()) continue;
      Op& deduplicate = *found->second;
      if (op.type == ops::kAsSparse) deduplicates[op.outputs[0]] = &deduplicate;
      const bool splits = op.type == ops::kSplitIds && op.inputs.size() == 1;
      if (!splits && op.type != ops::kMergeIds) continue;
      const int64_t parts = splits ? std::ssize(op.outputs) : std::ssize(op.inputs) - 1;
      if (parts == 1 || op.attrs.has("shards") || deduplicate.attrs.get_or("parts", parts) != parts)
        continue;
      if (!deduplicate.attrs.has("parts")) {
        deduplicate.attrs.set("parts", parts);
        deduplicate.outputs.push_back(program.unique_name(deduplicate.outputs[0] + "@OWNERS"));
        program.add_var(
            {.name = deduplicate.outputs.back(), .type = dense({kDynamic}, DType::kInt64)});
      }
      if (splits) {
        op.inputs.push_back(deduplicate.outputs.back());
      } else {
        op.inputs[0] = deduplicate.outputs.back();
        op.attrs.set("by_owner", true);
      }
    }
  }
  return program;
}

}  // namespace cleave::optimize_passes
