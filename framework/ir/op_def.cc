#include "framework/ir/op_def.h"

#include "framework/base/error.h"

namespace cleave {
namespace {

std::string describe_call(const Program& program, const Op& op) {
  std::string text;
  for (const std::string& name : op.inputs) {
    if (!text.empty()) text += ", ";
    text += program.has_var(name) ? name + ": " + to_string(program.var(name).type) : name;
  }
  return fmt::format("{}({})", op.type, text);
}

}  // namespace

void ShapeContext::add_output_in_place(int input) {
  const Var& var = input_var(input);
  if (!var.persistent()) fail("'{}' is updated in place, so it must be persistent", var.name);
  if (outputs_.size() >= op_->outputs.size() || op_->outputs[outputs_.size()] != var.name) {
    fail("output {} must be '{}', which is updated in place", outputs_.size(), var.name);
  }
  add_output(var.type);
}

void ShapeContext::add_declared_outputs() {
  for (const std::string& name : op_->outputs) add_output(program_->var(name).type);
}

void OpRegistry::add(std::span<const OpDef* const> defs) {
  for (const OpDef* def : defs) {
    if (!defs_.emplace(def->name, def).second) fail("the op '{}' is listed twice", def->name);
  }
}

const OpDef& OpRegistry::at(std::string_view name) const {
  const auto at = defs_.find(name);
  if (at == defs_.end()) fail("there is no op '{}'", name);
  return *at->second;
}

std::vector<const OpDef*> OpRegistry::all() const {
  std::vector<const OpDef*> defs;
  defs.reserve(defs_.size());
  for (const auto& [name, def] : defs_) defs.push_back(def);
  return defs;
}

std::vector<Type> OpRegistry::infer(const Program& program, const Op& op) const {
  const OpDef& def = at(op.type);
  try {
    ShapeContext context(program, op);
    if (context.inputs() < def.min_inputs) fail("needs at least {} inputs", def.min_inputs);
    if (context.inputs() > def.max_inputs) fail("takes at most {} inputs", def.max_inputs);
    def.infer(context);
    if (context.outputs().size() != op.outputs.size()) {
      fail("has {} outputs, not {}", context.outputs().size(), op.outputs.size());
    }
    return context.outputs();
  } catch (const Error& error) {
    fail("{}: {}", describe_call(program, op), error.what());
  }
}

bool can_run_in_tiles(const Program& program, const Op& op, const OpRegistry& registry) {
  const OpDef& def = registry.at(op.type);
  const auto has_batch = [&](const std::string& name) {
    return program.var(name).type.shape.has_batch();
  };
  const auto is_sum = [&](const std::string& name) {
    const Type& type = program.var(name).type;
    return def.has(kSumsBatch) && type == dense(type.shape) && type.shape.is_static();
  };
  if (def.has(kMixesSamples) || def.has(kHasEffect) || std::ranges::none_of(op.inputs, has_batch)) {
    return false;
  }
  // A random number goes by its element's place, which a tile of lists does not know.
  if (op.type == "dropout_mask") return program.var(op.inputs[0]).type.shape.is_static(1);
  return std::ranges::all_of(op.outputs, has_batch) || std::ranges::all_of(op.outputs, is_sum);
}

void append_op(Program& program, std::string_view block, Op op, const OpRegistry& registry) {
  const std::vector<Type> types = registry.infer(program, op);
  for (size_t i = 0; i < types.size(); ++i) {
    if (!program.has_var(op.outputs[i])) program.add_var({.name = op.outputs[i], .type = types[i]});
  }
  program.block(block).ops.push_back(std::move(op));
}

}  // namespace cleave
