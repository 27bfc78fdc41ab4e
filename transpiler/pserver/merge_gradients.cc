#include <algorithm>

#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/pserver/passes.h"
#include "transpiler/trainer/passes.h"

namespace cleave::pserver_passes {
namespace {

constexpr const char* kSharesVar = "@SHARES";

Names from_each_trainer(const Target& pserver, const std::string& name) {
  Names names;
  for (int trainer = 0; trainer < pserver->options.trainers; ++trainer) {
    names.push_back(pserver->from_trainer(name, trainer));
  }
  return names;
}

Names add_inputs(Program& program, Names names, const Type& type) {
  for (const std::string& name : names) {
    program.clone_variable({.name = name, .role = Role::kInput, .type = type});
  }
  return names;
}

void receive_gradient(Program& program, const Target& pserver, const Optimized& optimized,
                      std::string_view block) {
  Type type = pserver->source.var(grad_name(optimized.whole)).type;
  Names parts;
  if (optimized.slice == nullptr) {
    parts = table_grad_list(pserver, optimized.whole);
  } else {
    if (!optimized.slice->suffix.empty()) type.shape = type.shape.with_rows(optimized.slice->rows);
    if (pserver->options.merges()) parts = from_each_trainer(pserver, optimized.gradient);
  }
  const Type rows{VarKind::kSparseRows, type.dtype, type.shape};
  if (optimized.form == kByRows) type = rows;
  if (parts.empty()) {
    add_inputs(program, {optimized.gradient}, type);
    return;
  }
  Op merge{ops::kMerge, add_inputs(program, std::move(parts), type), {optimized.gradient}};
  // Some trainers may push the whole gradient in a step, and others rows.
  if (pserver->takes_rows && type != rows && type.shape.rank() > 0) {
    const Names more =
        add_inputs(program, from_each_trainer(pserver, optimized.gradient + kByRows), rows);
    merge.inputs.insert(merge.inputs.end(), more.begin(), more.end());
  }
  if (pserver->options.merges() && pserver->is_weighted(optimized.whole)) {
    merge.inputs.insert(merge.inputs.begin(), kSharesVar);
    merge.attrs.set("weighted", true);
  }
  pserver.append(program, block, std::move(merge));
}

void measure_own_part(Program& program, const Target& pserver, const Op& measure) {
  Op part{measure.type, {}, {on_pserver(measure.outputs[0], pserver.number)}, measure.attrs};
  for (const Optimized& optimized : optimized_by(pserver)) {
    part.inputs.insert(part.inputs.end(),
                       std::ranges::count(measure.inputs, grad_name(optimized.whole)),
                       optimized.gradient);
  }
  if (!part.inputs.empty()) pserver.append(program, kMeasurePhase, std::move(part));
}

}  // namespace

Names table_grad_list(const Target& pserver, const std::string& table) {
  Names names;
  if (pserver->options.mode == Mode::kAsync) return names;
  for (int trainer = 0; trainer < pserver->options.trainers; ++trainer) {
    names.push_back(on_pserver(on_trainer(grad_name(table), trainer), pserver.number));
  }
  return names;
}

Program add_up_rounds(Program program, const Target& pserver) {
  if (!pserver->joins() || pserver.number != 0) return program;
  const Program trainer =
      trainer_passes::join_batches(trainer_passes::drop_updates(pserver->source, pserver), pserver);
  for (const Op& op : trainer.ops(kComputeBlock)) {
    if (op.type != ops::kAllReduce) continue;
    const Round round(op.attrs.get<int64_t>("round"));
    const Names parts = add_inputs(program, from_each_trainer(pserver, round.total),
                                   trainer.var(op.inputs[0]).type);
    pserver.append(program, round.phase, {ops::kMerge, parts, {round.total}});
  }
  return program;
}

Program add_up_batch_sums(Program program, const Target& pserver) {
  if (!pserver->reduces() || pserver.number != 0) return program;
  const auto add_up = [&](const std::string& sum, const Type& type) {
    pserver.append(
        program, kReducePhase,
        {ops::kMerge, add_inputs(program, from_each_trainer(pserver, sum), type), {over_all(sum)}});
  };
  for (const std::string& sum : pserver->flow.summarize(pserver->merging.losses).sums) {
    add_up(sum, pserver->source.var(sum).type);
  }
  add_up(kSamplesVar, dense({}));
  return program;
}

Program merge_gradients(Program program, const Target& pserver) {
  const bool measures = pserver->relays_measures();
  if (pserver->options.merges()) {
    pserver.append(program, measures ? kMeasurePhase : kStepPhase,
                   {ops::kShares,
                    add_inputs(program, from_each_trainer(pserver, kWeightVar), dense({})),
                    {kWeightVar, kSharesVar}});
  } else {
    add_inputs(program, {kWeightVar}, dense({}));
  }
  program.block(kStepPhase);
  for (const Optimized& optimized : optimized_by(pserver)) {
    program.block(optimized.block);
    receive_gradient(program, pserver, optimized, measures ? kMeasurePhase : optimized.block);
  }
  for (const Op& measure : pserver->updates.measures) {
    if (measures) measure_own_part(program, pserver, measure);
    // Every sync trainer sends the same total.
    add_inputs(program, measure.outputs, pserver->source.var(measure.outputs[0]).type);
  }
  return program;
}

}  // namespace cleave::pserver_passes
