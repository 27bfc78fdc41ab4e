#include "framework/ir/prune.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "framework/ir/structural_ops.h"

namespace cleave {

std::vector<Op> ops_needed_for(std::span<const Op> ops, const Names& wanted, const Names& known) {
  const std::unordered_set<std::string_view> given(known.begin(), known.end());
  std::unordered_set<std::string_view> needed(wanted.begin(), wanted.end());
  const auto is_needed = [&](const std::string& name) {
    return needed.contains(name) && !given.contains(name);
  };
  std::vector<Op> kept;
  for (const Op& op : std::views::reverse(ops)) {
    if (std::ranges::none_of(op.outputs, is_needed)) continue;
    needed.insert(op.inputs.begin(), op.inputs.end());
    kept.push_back(op);
  }
  std::ranges::reverse(kept);
  return kept;
}

std::vector<Op> in_mode(std::span<const Op> ops, bool training) {
  std::vector<Op> chosen(ops.begin(), ops.end());
  for (Op& op : chosen) {
    if (op.type == ops::kIfTraining)
      op = {ops::kIdentity, {op.inputs[training ? 0 : 1]}, op.outputs};
  }
  return chosen;
}

}  // namespace cleave
