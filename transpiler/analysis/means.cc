#include "transpiler/analysis/means.h"

#include <algorithm>
#include <set>

#include "framework/ir/structural_ops.h"

namespace cleave {

Names terms_behind(const BatchFlow& flow, const Names& results,
                   const std::function<bool(const Op&)>& is_mean) {
  Names terms;
  std::set<std::string> seen;
  const auto visit = [&](const auto& self, const std::string& name) -> void {
    if (flow.of(name) == Flow::kShared || !seen.insert(name).second) return;
    const Op* op = flow.writer(name);
    if (flow.of(name) != Flow::kFinished || is_mean(*op)) {
      terms.push_back(name);
    } else if (op->type == ops::kNanIfZero) {
      self(self, op->inputs[0]);
    } else {
      for (const std::string& input : op->inputs) self(self, input);
    }
  };
  for (const std::string& name : results) visit(visit, name);
  return terms;
}

Means means_behind(const BatchFlow& flow, const std::string& name) {
  const auto is_mean = [&](const Op& op) {
    return op.type == ops::kNormalize && flow.of(op.inputs[1]) != Flow::kShared;
  };
  Means means;
  for (const std::string& term : terms_behind(flow, {name}, is_mean)) {
    if (flow.of(term) != Flow::kFinished) {
      means.alone = false;
    } else if (const std::string& normaliser = flow.writer(term)->inputs[1];
               std::ranges::count(means.normalisers, normaliser) == 0) {
      means.normalisers.push_back(normaliser);
    }
  }
  return means;
}

}  // namespace cleave
