#include "framework/ir/upgrade.h"

#include <set>

#include "framework/ir/structural_ops.h"

namespace cleave {

Program upgraded(Program stored) {
  // An AUC's histogram once had a bounded number of bins.
  const Shape binned{int64_t{1} << 22, 2};
  std::set<std::string> histograms;
  for (const Block& block : stored.blocks) {
    for (const Op& op : block.ops) {
      if (op.type == ops::kAucHistogram) histograms.insert(op.outputs.begin(), op.outputs.end());
    }
  }
  if (histograms.empty()) return stored;
  Program program;
  program.attrs = std::move(stored.attrs);
  program.blocks = std::move(stored.blocks);
  for (Var var : stored.vars()) {
    if (var.type.shape == binned && histograms.contains(var.name)) var.type.shape[0] = kDynamic;
    program.add_var(std::move(var));
  }
  return program;
}

}  // namespace cleave
