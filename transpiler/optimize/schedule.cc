#include "framework/ir/prune.h"
#include "framework/ir/roles.h"
#include "transpiler/optimize/passes.h"

namespace cleave::optimize_passes {

Program prune_reports(Program program, const Names& fetch, const OpRegistry& /*registry*/) {
  if (program.find_block(kReportBlock) == nullptr) return program;
  program.block(kReportBlock).ops = ops_needed_for(program.ops(kReportBlock), fetch);
  program.drop_unused_temporaries();
  return program;
}

Program schedule(Program program, const Names& /*fetch*/, const OpRegistry& /*registry*/) {
  if (!program.attrs.has("trainer")) return program;
  std::erase_if(program.blocks, [](const Block& block) { return block.ops.empty(); });
  const auto set_order = [&](const char* stage, std::initializer_list<std::string_view> blocks) {
    Names order;
    for (const std::string_view block : blocks) {
      if (program.find_block(block) != nullptr) order.emplace_back(block);
    }
    program.attrs.set(stage, order);
  };
  set_order(kRunsAhead, {kPrepareBlock});
  set_order(kRunsInStep, {kPullBlock, kComputeBlock, kReportBlock, kPushBlock});
  set_order(kRunsLast, {kFlushBlock});
  return program;
}

}  // namespace cleave::optimize_passes
