#include <algorithm>
#include <map>

#include "framework/ir/structural_ops.h"
#include "transpiler/optimize/passes.h"
#include "transpiler/pass.h"

namespace cleave::optimize_passes {
namespace {

int64_t number_in(const Op* op, const char* name) { return op->attrs.get<int64_t>(name); }

// Takes out of `slices` the first, and those that follow it without a gap or an overlap.
std::vector<const Op*> take_neighbours(std::vector<const Op*>& slices) {
  std::vector<const Op*> run;
  std::erase_if(slices, [&](const Op* next) {
    const bool follows = run.empty() || (number_in(next, "axis") == number_in(run[0], "axis") &&
                                         number_in(next, "start") == number_in(run.back(), "stop"));
    if (follows) run.push_back(next);
    return follows;
  });
  return run;
}

}  // namespace

Program join_slices(Program program, const Names& fetch, const OpRegistry& registry) {
  const Mentions writers(program, &Op::outputs);
  Replacements replacements;
  for (const Block& block : program.blocks) {
    for (const Op& op : block.ops) {
      if (op.type != ops::kSum) continue;
      Op sum{ops::kSum, {}, op.outputs};
      std::vector<const Op*> slices;
      for (const std::string& term : op.inputs) {
        const std::vector<const Op*>& made_by = writers.of(term).ops;
        const bool is_slice = made_by.size() == 1 && made_by[0]->type == "slice_grad";
        is_slice ? slices.push_back(made_by[0]) : sum.inputs.push_back(term);
      }
      std::ranges::stable_sort(slices, {}, [](const Op* one) { return number_in(one, "start"); });
      std::vector<Op> ops;
      while (!slices.empty()) {
        const std::vector<const Op*> run = take_neighbours(slices);
        std::string& term = sum.inputs.emplace_back(run[0]->outputs[0]);
        if (run.size() == 1) continue;
        Names parts(run.size());
        std::ranges::transform(run, parts.begin(), [](const Op* one) { return one->inputs[0]; });
        term = emit_op(program, ops, ops::kConcat, parts, {{"axis", number_in(run[0], "axis")}},
                       registry);
        Attrs whole = run[0]->attrs;
        whole.set("stop", number_in(run.back(), "stop"));
        if (number_in(run[0], "start") > 0 ||
            number_in(run.back(), "stop") < number_in(run[0], "length"))
          term = emit_op(program, ops, "slice_grad", {term}, whole, registry);
      }
      if (ops.empty()) continue;
      ops.push_back(std::move(sum));
      replacements[&op] = std::move(ops);
    }
  }
  replace_ops(program, replacements, fetch, registry);
  return program;
}

}  // namespace cleave::optimize_passes
