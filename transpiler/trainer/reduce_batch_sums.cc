#include <map>

#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/trainer/passes.h"

namespace cleave::trainer_passes {

// Every trainer then holds the loss of the joined batches, and derives its own samples' part of
// the gradient. What reaches the loss without passing through a sample is shared out among them.
Program reduce_batch_sums(Program program, const Target& trainer) {
  if (!trainer->reduces()) return program;
  const auto append = [&](Op op) { trainer.append(program, kComputeBlock, std::move(op)); };
  const auto is_float = [&](const std::string& name) {
    return program.var(name).type.dtype == DType::kFloat32;
  };
  const Summary summary = trainer->flow.summarize(trainer->merging.losses);
  append({ops::kCount, {trainer->flow.samples_behind(summary.sums.at(0))}, {kSamplesVar}});
  Op check{ops::kCheckFinite};
  Op reduce{ops::kReduce, summary.sums};
  reduce.inputs.emplace_back(kSamplesVar);
  std::map<std::string, std::string> joined;
  Names sent;
  for (const std::string& sum : reduce.inputs) {
    if (is_float(sum)) check.inputs.push_back(sum);
    sent.push_back(trainer->from_trainer(sum, trainer.number));
    reduce.outputs.push_back(joined[sum] = over_all(sum));
  }
  reduce.attrs = {{"pserver", int64_t{0}}, {"names", sent}, {"phase", std::string(kReducePhase)}};
  append(check);
  append(reduce);

  const std::string share = "@SHARE";
  append({ops::kNormalize, {kSamplesVar, over_all(kSamplesVar)}, {share}});
  for (const std::string& name : summary.shared) {
    if (!is_float(name)) continue;
    append({ops::kScaleGradient, {name, share}, {joined[name] = over_all(name)}});
  }
  for (Op op : summary.finishing) {
    for (std::string& input : op.inputs) {
      if (joined.contains(input)) input = joined[input];
    }
    for (std::string& output : op.outputs) output = joined[output] = over_all(output);
    append(std::move(op));
  }
  return change_variables(program, [&](Var var) {
    // A tally follows no loss.
    const auto loss = joined.find(var.attrs.get_or<std::string>("minimizes", ""));
    if (loss != joined.end()) var.attrs.set("minimizes", loss->second);
    return var;
  });
}

}  // namespace cleave::trainer_passes
