#include "framework/ir/autodiff.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "framework/base/error.h"
#include "framework/ir/grad_builder.h"
#include "framework/ir/prune.h"
#include "framework/ir/structural_ops.h"

namespace cleave {
namespace {

// Walks the forward ops backwards in a copy of the program, where results have provisional names.
// Only what the targets need is then carried into the real one.
class Backward final : public GradBuilder {
 public:
  Backward(Program program, std::set<std::string> active, const OpRegistry& registry)
      : scratch_(std::move(program)), active_(std::move(active)), registry_(&registry) {
    scratch_.blocks.clear();
  }

  void run(std::span<const Op> forward, const Objective& objective) {
    parts_[objective.loss].push_back(fill(type_of(objective.loss).shape, 1));
    for (const Op& op : std::views::reverse(forward)) {
      bool has_gradient = false;
      for (const std::string& output : op.outputs) has_gradient |= total(output, false);
      const auto rule = registry_->at(op.type).gradient;
      if (!has_gradient || rule == nullptr) continue;
      op_ = &op;
      rule(*this);
    }
    for (const std::string& target : objective.targets) name_target(target);
  }

  void carry_into(Program& program, std::string_view block) const {
    std::map<std::string, std::string> names = target_names_;
    Names wanted;
    for (const auto& [provisional, name] : names) wanted.push_back(provisional);
    for (Op op : ops_needed_for(scratch_.ops(kBackwardBlock), wanted)) {
      for (std::string& input : op.inputs) {
        if (const auto at = names.find(input); at != names.end()) input = at->second;
      }
      std::string& output = op.outputs[0];
      if (!names.contains(output)) names[output] = program.unique_name(stem_for(op));
      output = names[output];
      append_op(program, block, std::move(op), *registry_);
    }
  }

  [[nodiscard]] const Op& op() const override { return *op_; }
  [[nodiscard]] Type type_of(std::string_view name) const override {
    return scratch_.var(name).type;
  }
  [[nodiscard]] std::string grad(int output) const override {
    const auto at = parts_.find(op_->outputs.at(output));
    return at == parts_.end() ? std::string() : at->second.front();
  }
  std::string emit(std::string_view type, Names inputs, Attrs attrs) override {
    std::string name = fmt::format("@{}", scratch_.vars().size());
    append_op(scratch_, kBackwardBlock,
              {std::string(type), std::move(inputs), {name}, std::move(attrs)}, *registry_);
    return name;
  }
  void add_grad(int input, std::string name) override {
    const std::string& var = op_->inputs.at(input);
    if (!active_.contains(var)) return;
    part_of_.try_emplace(name, var);
    parts_[var].push_back(std::move(name));
  }

 private:
  std::string fill(const Shape& shape, double value) {
    return emit(ops::kFill, {}, {{"shape", Ints(shape.begin(), shape.end())}, {"value", value}});
  }

  // Leaves the variable with one part, its whole gradient. False if it has none.
  bool total(const std::string& var, bool is_target) {
    const auto at = parts_.find(var);
    if (at == parts_.end()) return false;
    // Only optimizers take sparse rows; the gradient rule of whatever computed `var` does not.
    const auto is_sparse = [&](const std::string& part) {
      return type_of(part).kind == VarKind::kSparseRows;
    };
    if (!is_target && std::ranges::all_of(at->second, is_sparse)) {
      at->second.insert(at->second.begin(), fill(type_of(var).shape, 0));
    }
    if (at->second.size() > 1) at->second = {emit(ops::kSum, at->second, {})};
    total_of_.try_emplace(at->second.front(), var);
    return true;
  }

  void name_target(const std::string& target) {
    if (!total(target, true)) return;
    std::string result = parts_[target].front();
    // A rule may hand one value to two inputs, or pass on a forward value.
    if (target_names_.contains(result) || !result.starts_with('@')) {
      result = emit(ops::kIdentity, {result}, {});
    }
    target_names_[result] = grad_name(target);
  }

  [[nodiscard]] std::string stem_for(const Op& op) const {
    const std::string& provisional = op.outputs[0];
    if (const auto at = total_of_.find(provisional); at != total_of_.end()) {
      // Under another objective the variable may be a target, which owns the plain name.
      const bool reserved = scratch_.var(at->second).persistent();
      return grad_name(at->second) + (reserved ? ".part" : "");
    }
    const auto at = part_of_.find(provisional);
    return at == part_of_.end() ? grad_name(op.type) + ".tmp" : grad_name(at->second) + ".part";
  }

  Program scratch_;
  std::set<std::string> active_;
  const OpRegistry* registry_;
  const Op* op_ = nullptr;
  std::map<std::string, Names> parts_;
  std::map<std::string, std::string> part_of_;
  std::map<std::string, std::string> total_of_;
  std::map<std::string, std::string> target_names_;
};

}  // namespace

void add_target(std::vector<Objective>& objectives, const std::string& loss,
                const std::string& target) {
  const auto at = std::ranges::find(objectives, loss, &Objective::loss);
  (at == objectives.end() ? objectives.emplace_back(Objective{.loss = loss}) : *at)
      .targets.push_back(target);
}

std::vector<Objective> objectives_of(const Program& program) {
  std::vector<Objective> objectives;
  for (const Var& var : program.vars()) {
    if (!var.trainable() || !var.attrs.has("minimizes")) continue;
    add_target(objectives, var.attrs.get<std::string>("minimizes"), var.name);
  }
  return objectives;
}

std::set<std::string> active_variables(const Program& program, std::span<const Op> forward,
                                       const Objective& objective, const OpRegistry& registry) {
  std::set<std::string> varied(objective.targets.begin(), objective.targets.end());
  const auto is_varied = [&](const std::string& name) { return varied.contains(name); };
  for (const Op& op : forward) {
    if (registry.at(op.type).gradient == nullptr || std::ranges::none_of(op.inputs, is_varied)) {
      continue;
    }
    for (const std::string& output : op.outputs) {
      if (program.var(output).type.dtype == DType::kFloat32) varied.insert(output);
    }
  }
  std::set<std::string> active;
  const auto is_active = [&](const std::string& name) { return active.contains(name); };
  if (is_varied(objective.loss)) active.insert(objective.loss);
  for (const Op& op : std::views::reverse(forward)) {
    if (registry.at(op.type).gradient == nullptr || std::ranges::none_of(op.outputs, is_active)) {
      continue;
    }
    std::ranges::copy_if(op.inputs, std::inserter(active, active.end()), is_varied);
  }
  return active;
}

void append_backward(Program& program, std::span<const Op> forward,
                     std::span<const Objective> objectives, std::string_view block,
                     const OpRegistry& registry) {
  for (const Objective& objective : objectives) {
    const Type& type = program.var(objective.loss).type;
    if (!is_one_number(type)) {
      fail("the loss '{}' must be one float32 number, but it is {}", objective.loss,
           to_string(type));
    }
    Backward backward(program, active_variables(program, forward, objective, registry), registry);
    backward.run(forward, objective);
    backward.carry_into(program, block);
  }
}

Program differentiate(const Program& program, const OpRegistry& registry) {
  Program result = program;
  result.blocks = {{std::string(kForwardBlock), program.ops(kForwardBlock)}};
  result.drop_unused_temporaries();
  append_backward(result, program.ops(kForwardBlock), objectives_of(program), kBackwardBlock,
                  registry);
  return result;
}

}  // namespace cleave
