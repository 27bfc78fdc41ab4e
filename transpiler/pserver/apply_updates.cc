#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/pserver/passes.h"

namespace cleave::pserver_passes {
namespace {

// What a variable of the source's update block is called in one optimize block.
std::string name_in(const Optimized& optimized, const Target& pserver, const std::string& name) {
  if (name == grad_name(optimized.whole)) return optimized.gradient;
  if (optimized.slice == nullptr || !pserver->updates.owners.contains(name)) return name;
  const Var& var = pserver->source.var(name);
  return var.persistent() ? slice_name(var, *optimized.slice)
                          : name + optimized.slice->suffix + optimized.form;
}

}  // namespace

Program apply_updates(Program program, const Target& pserver) {
  pserver.append(program, kStepPhase, {ops::kSkipIfZero, {kWeightVar}});
  for (const Op& op : pserver->updates.scalar) pserver.append(program, kStepPhase, op);
  for (const Optimized& optimized : optimized_by(pserver)) {
    const auto updates = pserver->updates.of_parameter.find(optimized.whole);
    if (updates == pserver->updates.of_parameter.end()) continue;
    for (Op op : updates->second) {
      for (std::string& name : op.inputs) name = name_in(optimized, pserver, name);
      for (std::string& name : op.outputs) name = name_in(optimized, pserver, name);
      pserver.append(program, optimized.block, std::move(op));
    }
  }
  return program;
}

}  // namespace cleave::pserver_passes
