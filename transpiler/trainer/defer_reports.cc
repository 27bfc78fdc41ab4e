#include <algorithm>

#include "framework/ir/prune.h"
#include "framework/ir/roles.h"
#include "transpiler/trainer/passes.h"

namespace cleave::trainer_passes {

Program defer_reports(Program program, const Target& trainer) {
  const std::vector<Op> all = std::exchange(program.block(kComputeBlock).ops, {});
  const auto has_effect = [&](const Op& op) {
    return trainer->registry->at(op.type).has(kHasEffect);
  };
  // The backward pass ends in a check of all that is pushed, and that check is an effect.
  Names wanted;
  for (const Op& op : all) {
    if (has_effect(op)) wanted.insert(wanted.end(), op.inputs.begin(), op.inputs.end());
  }
  const std::vector<Op> needed = ops_needed_for(all, wanted);
  order_blocks(program,
               {kPrepareBlock, kPullBlock, kComputeBlock, kReportBlock, kPushBlock, kFlushBlock});
  auto next_needed = needed.begin();
  for (const Op& op : all) {
    const bool is_needed = next_needed != needed.end() && *next_needed == op;
    if (is_needed) ++next_needed;
    program.block(is_needed || has_effect(op) ? kComputeBlock : kReportBlock).ops.push_back(op);
  }
  return program;
}

}  // namespace cleave::trainer_passes
