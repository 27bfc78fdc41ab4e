#include "transpiler/key_plan.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "framework/ir/text.h"
#include "transpiler/pserver/passes.h"
#include "transpiler/trainer/passes.h"

namespace cleave {

KeyPlan::KeyPlan(Program source, std::string key, const PlanOptions& options, int first_pserver,
                 const OpRegistry& registry)
    : analysis_(std::move(source), options, registry), key_(std::move(key)) {
  if (!analysis_.updates.measures.empty()) {
    fail("clip_norm needs all gradients of a step at once, but each key is updated by itself");
  }
  analysis_.merging.rule = MergeRule::kSum;
  analysis_.takes_rows = true;
  if (var().is_table()) {
    for (int pserver = 0; pserver < options.pservers; ++pserver) {
      slices_.push_back({.parameter = key_, .pserver = pserver});
    }
  } else {
    for (Slice& slice : analysis_.layout.at(key_))
      slice.pserver = first_pserver++ % options.pservers;
    slices_ = analysis_.slices(key_);
  }
  analysis_.plan_attrs.set("seed", static_cast<int64_t>(this->source().seed()));
  add_fingerprint(analysis_.plan_attrs, std::to_string(first_pserver));
}

std::string KeyPlan::weight_name(int trainer) const {
  return analysis_.from_trainer(kWeightVar, trainer);
}

Names KeyPlan::gradient_names(VarKind kind, int trainer) const {
  if (var().is_table()) return trainer_passes::table_grad_list({&analysis_, trainer}, key_);
  Names names;
  for (const Slice& slice : slices_) {
    const char* form = kind == VarKind::kDense ? "" : pserver_passes::kByRows;
    names.push_back(analysis_.from_trainer(grad_name(key_) + slice.suffix + form, trainer));
  }
  return names;
}

// Pushes go only to the owners, so a copy of the step count anywhere else would fall behind.
Program KeyPlan::pserver_program(int pserver) const {
  if (std::ranges::count(slices_, pserver, &Slice::pserver) == 0) {
    return idle_pserver_program(attrs(), pserver, *analysis_.registry);
  }
  return run_passes(source(), pserver_passes::kAll, "pserver", {&analysis_, pserver}, {});
}

Program idle_pserver_program(Attrs plan_attrs, int pserver, const OpRegistry& registry) {
  Program program;
  program.attrs = std::move(plan_attrs);
  program.attrs.set("pserver", int64_t{pserver});
  const Attrs attrs{{"phases", Names()}, {"grad_to_block", Names()}, {"prefetch", Names()}};
  append_op(program, kServeBlock, {ops::kListenAndServe, {}, {}, attrs}, registry);
  return program;
}

}  // namespace cleave
