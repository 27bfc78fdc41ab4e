#include "transpiler/analysis/analysis.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "framework/base/error.h"
#include "framework/ir/autodiff.h"
#include "framework/ir/prune.h"
#include "framework/ir/structural_ops.h"
#include "framework/ir/text.h"
#include "framework/ir/verifier.h"

namespace cleave {
namespace {

void check_forward(const Program& source, const OpRegistry& registry) {
  for (const Op& op : source.ops(kForwardBlock)) {
    if (registry.at(op.type).has(kHasEffect)) refuse(op, "the forward block can have no effects");
    for (const std::string& output : op.outputs) {
      if (source.var(output).persistent()) {
        refuse(op, fmt::format("it changes '{}', which only an update may do", output));
      }
    }
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      const Var& var = source.var(op.inputs[i]);
      if (var.role == Role::kState && var.attrs.has("slot_of")) {
        refuse(op, fmt::format("'{}' is an optimizer's, and stays on the pservers", var.name));
      }
      if (var.is_table() && (op.type != ops::kLookup || i != 0)) {
        refuse(op, fmt::format("no trainer holds the table '{}': only lookup reads it", var.name));
      }
    }
  }
}

// The trainers derive their gradients anew, which must not change what the program means.
void check_backward(const Program& source, const OpRegistry& registry) {
  const Program derived = differentiate(source, registry);
  const std::vector<Op>& given = source.ops(kBackwardBlock);
  const std::vector<Op>& expected = derived.ops(kBackwardBlock);
  std::map<std::string, std::string> expected_names;
  for (size_t i = 0; i < given.size(); ++i) {
    Op op = given[i];
    if (i < expected.size() && op.outputs.size() == 1) {
      for (std::string& input : op.inputs) {
        if (expected_names.contains(input)) input = expected_names[input];
      }
      // Only the names of the parameters' gradients matter.
      const std::string stem = op.outputs[0].substr(0, op.outputs[0].rfind("@GRAD"));
      if (!source.has_var(stem) || !source.var(stem).persistent() ||
          op.outputs[0] != grad_name(stem)) {
        op.outputs[0] = expected_names[given[i].outputs[0]] = expected[i].outputs[0];
      }
      if (op == expected[i]) continue;
    }
    refuse(given[i], "the backward block must be the one that follows from the forward block");
  }
  if (given.size() < expected.size()) {
    fail("the backward block lacks {}", to_text(derived, expected[given.size()]));
  }
}

Program checked(Program source, const PlanOptions& options, const OpRegistry& registry) {
  check_options(options);
  if (source.attrs.has("plan")) fail("the program is already transpiled");
  verify(source, registry);
  const std::array order{kForwardBlock, kBackwardBlock, kUpdateBlock};
  for (const Block& block : source.blocks) {
    if (std::ranges::find(order, block.name) == order.end()) {
      fail("a program has the blocks forward, backward and update, not '{}'", block.name);
    }
  }
  check_forward(source, registry);
  check_backward(source, registry);
  return source;
}

void check_joinable(const Analysis& analysis) {
  for (const Op& op : ops_needed_for(analysis.source.ops(kForwardBlock), analysis.merging.losses)) {
    if (!analysis.flow.mixes_samples(op) || analysis.flow.can_join(op)) continue;
    refuse(op,
           "it mixes the samples of a batch in a way that several sync trainers cannot share. With "
           "Program(batch_scope=\"trainer\"), each trainer mixes only its own batch");
  }
}

void check_reducible(const Analysis& analysis) {
  for (const std::string& name : analysis.flow.summarize(analysis.merging.losses).sums) {
    const Type& type = analysis.source.var(name).type;
    if (type.kind != VarKind::kDense || !type.shape.is_static()) {
      refuse(*analysis.flow.writer(name), "a loss can only use batch sums of a known shape");
    }
  }
}

}  // namespace

void refuse(const Op& op, std::string_view reason) {
  fail("cannot distribute {} = {}({}): {}", fmt::join(op.outputs, ", "), op.type,
       fmt::join(op.inputs, ", "), reason);
}

Analysis::Analysis(Program program, const PlanOptions& options, const OpRegistry& registry)
    : source(checked(std::move(program), options, registry)),
      options(options),
      registry(&registry),
      flow(source, source.ops(kForwardBlock), registry),
      merging(find_merging(source, flow, registry)),
      updates(find_updates(source, registry)),
      layout(find_layout(source, options)),
      plan_attrs(to_attrs(options)) {
  if (joins()) check_joinable(*this);
  if (reduces()) check_reducible(*this);
  add_fingerprint(plan_attrs, to_text(source));
}

Names Analysis::on_each_pserver(const std::string& name) const {
  Names names(options.pservers);
  for (int i = 0; i < options.pservers; ++i) names[i] = on_pserver(name, i);
  return names;
}

std::set<int> Analysis::pservers_of(const Op& measure) const {
  std::set<int> pservers;
  for (const std::string& gradient : measure.inputs) {
    const std::string& owner = updates.owners.at(gradient);
    if (source.var(owner).is_table()) {
      for (int pserver = 0; pserver < options.pservers; ++pserver) pservers.insert(pserver);
    } else {
      for (const Slice& slice : slices(owner)) pservers.insert(slice.pserver);
    }
  }
  return pservers;
}

}  // namespace cleave
