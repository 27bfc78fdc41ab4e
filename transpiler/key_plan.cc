#include "transpiler/key_plan.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "framework/ir/text.h"
#include "framework/ir/verifier.h"
#include "transpiler/analysis/analysis.h"
#include "transpiler/pass.h"

namespace cleave {

KeyPlan::KeyPlan(Program source, std::string key, const PlanOptions& options, int first_pserver,
                 const OpRegistry& registry)
    : source_(std::move(source)),
      key_(std::move(key)),
      options_(options),
      registry_(&registry),
      updates_(find_updates(source_, registry)),
      attrs_(to_attrs(options)) {
  check_options(options);
  if (!updates_.measures.empty()) {
    fail("clip_norm needs all gradients of a step at once, but each key is updated by itself");
  }
  if (var().is_table()) {
    for (int pserver = 0; pserver < options.pservers; ++pserver) {
      slices_.push_back({.parameter = key_, .pserver = pserver});
    }
  } else {
    slices_ = find_layout(source_, options).at(key_);
    for (Slice& slice : slices_) slice.pserver = first_pserver++ % options.pservers;
  }
  attrs_.set("seed", static_cast<int64_t>(source_.seed()));
  add_fingerprint(attrs_, to_text(source_) + std::to_string(first_pserver));
}

std::string KeyPlan::input_name(VarKind kind, int trainer) const {
  const std::string name = key_ + (kind == VarKind::kDense ? "@PUSH" : "@ROW_PUSH");
  return options_.merges() ? on_trainer(name, trainer) : name;
}

std::string KeyPlan::name_in(const Slice& slice, const std::string& name,
                             std::string_view block) const {
  const Var& var = source_.var(name);
  if (name == kStepVar) return key_ + kStepVar;
  if (var.attrs.flag("rate")) return rate_name();
  if (var.persistent()) return slice_name(var, slice);
  return updates_.owners.contains(name) ? fmt::format("{}@{}", name, block) : name;
}

Var KeyPlan::held(const Slice& slice, const Var& var) const {
  Var own = updates_.owners.contains(var.name) ? slice_variable(source_, var, slice) : var;
  own.name = name_in(slice, var.name, {});
  own.attrs.erase("minimizes");
  return own;
}

std::vector<Var> KeyPlan::state() const {
  std::vector<Var> vars;
  for (const Var& var : source_.vars()) {
    if (var.persistent()) vars.push_back(held({.parameter = key_}, var));
  }
  return vars;
}

void KeyPlan::append(Program& program, const Slice& slice, std::string_view block, Op op) const {
  for (std::string& name : op.inputs) name = name_in(slice, name, block);
  for (std::string& name : op.outputs) name = name_in(slice, name, block);
  append_op(program, block, std::move(op), *registry_);
}

Names KeyPlan::add_inputs(Program& program, const Slice& slice, VarKind kind) const {
  const Shape shape = program.var(slice.name()).type.shape;
  if (kind == VarKind::kDense ? var().is_table() : shape.rank() == 0) return {};
  Names names;
  for (int trainer = 0; trainer < (options_.merges() ? options_.trainers : 1); ++trainer) {
    program.add_var({.name = names.emplace_back(input_name(kind, trainer)),
                     .role = Role::kInput,
                     .type = {.kind = kind, .shape = shape}});
  }
  return names;
}

std::string KeyPlan::add_update(Program& program, const Slice& slice, const Names& gradients,
                                const std::string& block) const {
  const std::string gradient = name_in(slice, grad_name(key_), block);
  append_op(program, block, {ops::kMerge, gradients, {gradient}}, *registry_);
  for (Op op : updates_.of_parameter.at(key_)) {
    if (op.outputs[0] == key_ && !var().is_table()) op.attrs.set("lazy", true);
    append(program, slice, block, std::move(op));
  }
  return block_entry(program, gradient, block);
}

std::string KeyPlan::add_prefetch(Program& program, const Slice& slice) const {
  const std::string block = "prefetch";
  const std::string name = slice.name();
  const Shape shape = program.var(name).type.shape;
  std::string matrix = name;
  if (shape.rank() != 2) {
    matrix += "@MATRIX";
    const Attrs attrs{{"shape", Ints{shape.rows(), shape.row_size()}}};
    append_op(program, block, {ops::kReshape, {name}, {matrix}, attrs}, *registry_);
  }
  const std::string ids = name + "@IDS";
  program.add_var({.name = ids, .role = Role::kInput, .type = dense({kDynamic}, DType::kInt64)});
  append_op(program, block, {ops::kLookup, {matrix, ids}, {name + "@ROWS"}}, *registry_);
  return block_entry(program, name, block);
}

Program KeyPlan::pserver_program(int pserver) const {
  Program program;
  program.attrs = attrs_;
  program.attrs.set("pserver", int64_t{pserver});
  program.attrs.set("counter", key_ + kStepVar);
  program.block(kServeBlock);
  program.block(kStepPhase);
  const auto add = [&](std::string_view block, Op op) {
    append_op(program, block, std::move(op), *registry_);
  };
  Names updates;
  Names prefetches;
  const auto slice = std::ranges::find(slices_, pserver, &Slice::pserver);
  if (slice != slices_.end()) {
    for (const Var& var : source_.vars()) {
      if (var.persistent()) program.add_var(held(*slice, var));
    }
    const Names whole = add_inputs(program, *slice, VarKind::kDense);
    const Names rows = add_inputs(program, *slice, VarKind::kSparseRows);
    Names all = whole;
    all.insert(all.end(), rows.begin(), rows.end());
    add(kStepPhase, {ops::kSkipIfAbsent, all});
    for (const Op& op : updates_.scalar) append(program, *slice, kStepPhase, op);
    if (!whole.empty()) {
      add("optimize", {ops::kSkipIfAbsent, whole});
      updates.push_back(add_update(program, *slice, all, "optimize"));
    }
    if (!rows.empty()) {
      if (!whole.empty()) add("optimize.rows", {ops::kSkipIfPresent, whole});
      updates.push_back(add_update(program, *slice, rows, "optimize.rows"));
      prefetches.push_back(add_prefetch(program, *slice));
    }
  }
  const Attrs attrs{{"phases", Names{std::string(kStepPhase)}},
                    {"grad_to_block", updates},
                    {"prefetch", prefetches}};
  add(kServeBlock, {ops::kListenAndServe, {}, {}, attrs});
  verify(program, *registry_);
  return program;
}

}  // namespace cleave
