#include "transpiler/analysis/means.h"

#include <algorithm>
#include <set>

#include "framework/ir/structural_ops.h"

namespace cleave {

Means means_behind(const BatchFlow& flow, const std::string& name) {
  Means means;
  std::set<std::string> seen;
  const auto visit = [&](const auto& self, const std::string& value) -> void {
    if (flow.of(value) == Flow::kShared || !seen.insert(value).second) return;
    if (flow.of(value) != Flow::kFinished) {
      means.alone = false;
      return;
    }
    const Op& op = *flow.writer(value);
    if (op.type == ops::kNanIfZero) {
      self(self, op.inputs[0]);
    } else if (op.type != ops::kNormalize || flow.of(op.inputs[1]) == Flow::kShared) {
      for (const std::string& input : op.inputs) self(self, input);
    } else if (std::ranges::count(means.normalisers, op.inputs[1]) == 0) {
      means.normalisers.push_back(op.inputs[1]);
    }
  };
  visit(visit, name);
  return means;
}

}  // namespace cleave
