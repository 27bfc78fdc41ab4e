#include "engine/grow/predictions.h"

#include <algorithm>
#include <cctype>
#include <ranges>

#include "framework/base/error.h"
#include "framework/ir/structural_ops.h"

namespace cleave::grow {
namespace {

using NameSet = std::set<std::string>;

// The builder numbers the others by their op's type, and those numbers shift as a model grows.
bool has_given_name(const Op& op, const std::string& name) {
  const std::string stem = op.type + "_";
  return !name.starts_with(stem) ||
         std::isdigit(static_cast<unsigned char>(name[stem.size()])) == 0;
}

// Whether the op only weighs, or adds up, the losses of samples.
bool gathers_losses(const Program& program, const Op& op, const NameSet& learnt) {
  if (!program.var(op.outputs[0]).type.shape.has_batch()) return true;
  if (op.type == "multiply") return learnt.contains(op.inputs[0]) != learnt.contains(op.inputs[1]);
  return op.type == "scale" || op.type == ops::kReshape || op.type == ops::kIdentity;
}

// The elements of the values that the minimised losses gather, sorted.
std::vector<Symbol> sample_losses(const Trace& trace) {
  const Program& program = trace.program();
  const NameSet learnt = learnt_values(program);
  NameSet wanted;
  for (const Var& var : program.vars()) {
    if (var.attrs.has("minimizes")) wanted.insert(var.attrs.get<std::string>("minimizes"));
  }
  std::vector<Symbol> losses;
  for (const Op& op : std::views::reverse(program.ops(kForwardBlock))) {
    for (const std::string& name : op.outputs) {
      if (!wanted.contains(name) || !learnt.contains(name)) continue;
      if (gathers_losses(program, op, learnt)) {
        wanted.insert(op.inputs.begin(), op.inputs.end());
      } else {
        std::ranges::copy(trace.find(name)->elements, std::back_inserter(losses));
      }
    }
  }
  std::ranges::sort(losses);
  return losses;
}

std::vector<Symbol> sorted(std::vector<Symbol> symbols) {
  std::ranges::sort(symbols);
  return symbols;
}

}  // namespace

std::optional<std::string> changed_prediction(const Trace& before, const Trace& after) {
  const Program& saved = before.program();
  NameSet read;
  NameSet needed;  // by more than skipped layers
  bool has_compared = false;
  for (const Op& op : std::views::reverse(saved.ops(kForwardBlock))) {
    read.insert(op.inputs.begin(), op.inputs.end());
    for (const std::string& name : op.outputs) {
      if (read.contains(name) && !needed.contains(name)) continue;
      if (!before.ignores_input(op)) needed.insert(op.inputs.begin(), op.inputs.end());
      const Symbols* now = after.find(name);
      if (now == nullptr || !has_given_name(op, name) || !saved.var(name).type.shape.has_batch()) {
        continue;
      }
      has_compared = true;
      // A value that feeds others may gain columns, as a cross layer does.
      const std::vector<Symbol>& was = before.find(name)->elements;
      const bool is_kept = read.contains(name)
                               ? std::ranges::includes(sorted(now->elements), sorted(was))
                               : now->elements == was;
      if (!is_kept) return fmt::format("'{}'", name);
    }
  }
  const std::vector<Symbol> old_losses = sample_losses(before);
  const std::vector<Symbol> losses = sample_losses(after);
  if (old_losses.empty() || losses.empty()) {
    if (has_compared) return std::nullopt;
    fail("cannot grow: give the prediction a name, the same in the checkpoint and the program");
  }
  if (!std::ranges::includes(losses, old_losses)) return "each sample's loss";
  return std::nullopt;
}

}  // namespace cleave::grow
