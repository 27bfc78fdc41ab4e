#include <set>

#include "framework/ir/autodiff.h"
#include "framework/ir/prune.h"
#include "framework/ir/roles.h"
#include "transpiler/trainer/passes.h"

namespace cleave::trainer_passes {

Program drop_updates(Program program, const Target& trainer) {
  program.blocks = {{std::string(kComputeBlock), in_mode(program.ops(kForwardBlock), true)}};
  order_blocks(program, {kPrepareBlock, kPullBlock, kComputeBlock});
  program.drop_unused_temporaries();
  for (const auto& [name, value] : trainer->plan_attrs) program.attrs.set(name, value);
  program.attrs.set("trainer", int64_t{trainer.number});

  std::set<std::string> read;
  for (const Op& op : program.ops(kComputeBlock)) read.insert(op.inputs.begin(), op.inputs.end());
  // A parameter can be a loss as it is.
  for (const Objective& objective : objectives_of(program)) read.insert(objective.loss);
  return change_variables(program, [&](Var var) {
    return var.persistent() && !read.contains(var.name) ? std::nullopt
                                                        : std::optional(std::move(var));
  });
}

Program count_weight(Program program, const Target& trainer) {
  append_weight(program, kComputeBlock, trainer->merging, *trainer->registry);
  return program;
}

}  // namespace cleave::trainer_passes
