#include "framework/ir/program.h"

#include <algorithm>
#include <unordered_set>

#include "framework/base/error.h"
#include "framework/ir/structural_ops.h"

namespace cleave {

int Program::position_of(std::string_view name) const {
  const auto at = positions_.find(name);
  if (at == positions_.end()) fail("the program has no variable '{}'", name);
  return at->second;
}

bool Program::trains(std::string_view name) const {
  return var(name).trainable() && has_var(grad_name(name));
}

const Var& Program::add_var(Var var) {
  if (!positions_.emplace(var.name, static_cast<int>(vars_.size())).second) {
    fail("the name '{}' is already taken", var.name);
  }
  return vars_.emplace_back(std::move(var));
}

const Var& Program::clone_variable(const Var& var, std::string_view name) {
  Var clone = var;
  if (!name.empty()) clone.name = name;
  if (has_var(clone.name) && this->var(clone.name) == clone) return this->var(clone.name);
  return add_var(std::move(clone));
}

void Program::drop_unused_temporaries() {
  std::unordered_set<std::string_view> used;
  for (const Block& block : blocks) {
    for (const Op& op : block.ops) {
      used.insert(op.inputs.begin(), op.inputs.end());
      used.insert(op.outputs.begin(), op.outputs.end());
    }
  }
  positions_.clear();
  for (Var& var : std::exchange(vars_, {})) {
    if (var.role != Role::kTemporary || used.contains(var.name)) add_var(std::move(var));
  }
}

std::string Program::unique_name(std::string_view stem) const {
  if (!has_var(stem)) return std::string(stem);
  const auto numbered = [&](int64_t number) { return fmt::format("{}_{}", stem, number); };
  // Numbers are handed out in order, so bisection finds a free one without a quadratic search.
  int64_t taken = 0;
  int64_t free = 1;
  while (has_var(numbered(free))) taken = std::exchange(free, free * 2);
  while (free - taken > 1) {
    const int64_t middle = (taken + free) / 2;
    (has_var(numbered(middle)) ? taken : free) = middle;
  }
  return numbered(free);
}

const Block* Program::find_block(std::string_view name) const {
  const auto at = std::ranges::find(blocks, name, &Block::name);
  return at == blocks.end() ? nullptr : &*at;
}

Block& Program::block(std::string_view name) {
  const auto at = std::ranges::find(blocks, name, &Block::name);
  return at != blocks.end() ? *at : blocks.emplace_back(Block{.name = std::string(name)});
}

const std::vector<Op>& Program::ops(std::string_view block_name) const {
  static const std::vector<Op> none;
  const Block* found = find_block(block_name);
  return found == nullptr ? none : found->ops;
}

bool Program::operator==(const Program& other) const {
  return attrs == other.attrs && blocks == other.blocks && vars_.size() == other.vars_.size() &&
         std::ranges::all_of(vars_, [&](const Var& mine) {
           return other.has_var(mine.name) && other.var(mine.name) == mine;
         });
}

std::map<std::string, std::vector<const Var*>> slots_by_parameter(const Program& program) {
  std::map<std::string, std::vector<const Var*>> slots;
  for (const Var& var : program.vars()) {
    if (var.role == Role::kState && var.attrs.has("slot_of")) {
      slots[var.attrs.get<std::string>("slot_of")].push_back(&var);
    }
  }
  return slots;
}

bool takes_only_shape(const Op& op) {
  return op.type == ops::kCount || op.type == "ones_like" || op.type == "sample_index";
}

std::set<std::string> learnt_values(const Program& program) {
  std::set<std::string> learnt;
  for (const Var& var : program.vars()) {
    if (var.role == Role::kParameter) learnt.insert(var.name);
  }
  for (const Op& op : program.ops(kForwardBlock)) {
    if (!takes_only_shape(op) &&
        std::ranges::any_of(op.inputs, [&](const auto& name) { return learnt.contains(name); })) {
      learnt.insert(op.outputs.begin(), op.outputs.end());
    }
  }
  return learnt;
}

Program change_variables(const Program& program,
                         const std::function<std::optional<Var>(Var)>& change) {
  Program result;
  result.attrs = program.attrs;
  result.blocks = program.blocks;
  for (const Var& var : program.vars()) {
    if (std::optional<Var> changed = change(var)) result.add_var(std::move(*changed));
  }
  return result;
}

}  // namespace cleave
