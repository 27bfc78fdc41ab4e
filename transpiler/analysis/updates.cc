#include "transpiler/analysis/updates.h"

#include <set>

#include "framework/base/error.h"
#include "transpiler/analysis/analysis.h"

namespace cleave {
namespace {

// Follows the update block op by op.
class Sorter {
 public:
  Sorter(const Program& source, const OpRegistry& registry, Updates& updates)
      : source_(&source), registry_(&registry), updates_(&updates) {}

  void sort(const Op& op) {
    for (const std::string& input : op.inputs) check_available(op, input);
    if (registry_->at(op.type).has(kSumsRows)) {
      sort_measure(op);
    } else if (const std::string* owner = owner_of(op)) {
      sort_owned(op, *owner);
    } else {
      sort_scalar(op);
    }
  }

 private:
  // Null if the op belongs to no one parameter.
  [[nodiscard]] const std::string* owner_of(const Op& op) const {
    for (const std::string& input : op.inputs) {
      const auto at = updates_->owners.find(input);
      if (at != updates_->owners.end()) return &at->second;
    }
    return nullptr;
  }

  void check_available(const Op& op, const std::string& input) const {
    if (updates_->owners.contains(input) || scalars_.contains(input) ||
        source_->var(input).role == Role::kState) {
      return;
    }
    refuse(op, fmt::format("an update runs on a pserver, which does not have '{}'", input));
  }

  void sort_measure(const Op& op) {
    for (const std::string& input : op.inputs) {
      // A trainer may be the one to take the sum, and it has only the gradients.
      const auto owner = updates_->owners.find(input);
      if (owner == updates_->owners.end() || input != grad_name(owner->second)) {
        refuse(op, fmt::format("it can only sum gradients as they come, not '{}'", input));
      }
    }
    updates_->measures.push_back(op);
    scalars_.insert(op.outputs[0]);
  }

  void sort_owned(const Op& op, const std::string& owner) {
    if (!source_->has_var(owner) || !source_->trains(owner)) {
      refuse(op, fmt::format("'{}' has no gradient, so no step updates it", owner));
    }
    for (const std::string& input : op.inputs) {
      const auto at = updates_->owners.find(input);
      const bool scalar = source_->var(input).type.shape.rank() == 0;
      if (at == updates_->owners.end()) {
        if (!scalar) refuse(op, fmt::format("'{}' is not a scalar or sliced with it", input));
        read_by_owned_.insert(input);
      } else if (at->second != owner) {
        refuse(op, fmt::format("'{}' and '{}' may be on different pservers", owner, at->second));
      } else if (!scalar && !registry_->at(op.type).has(kRowWise)) {
        refuse(op, "a row of its result depends on other rows, which other pservers may hold");
      }
    }
    for (const std::string& output : op.outputs) {
      if (source_->var(output).persistent() && !updates_->owners.contains(output)) {
        refuse(op, fmt::format("every slice of '{}' would update '{}' again", owner, output));
      }
      updates_->owners.try_emplace(output, owner);
    }
    updates_->of_parameter[owner].push_back(op);
  }

  void sort_scalar(const Op& op) {
    for (const std::string& output : op.outputs) {
      // A pserver runs all such ops before any parameter's.
      if (read_by_owned_.contains(output)) {
        refuse(op, fmt::format("it changes '{}' after a parameter's update has read it", output));
      }
      scalars_.insert(output);
    }
    updates_->scalar.push_back(op);
  }

  const Program* source_;
  const OpRegistry* registry_;
  Updates* updates_;
  std::set<std::string> scalars_;
  std::set<std::string> read_by_owned_;
};

}  // namespace

Updates find_updates(const Program& source, const OpRegistry& registry) {
  Updates updates;
  for (const Var& var : source.vars()) {
    if (var.role == Role::kParameter) {
      updates.owners[var.name] = var.name;
      if (!source.trains(var.name)) continue;
      updates.trained.push_back(var.name);
      updates.owners[grad_name(var.name)] = var.name;
    } else if (var.role == Role::kState && var.attrs.has("slot_of")) {
      updates.owners[var.name] = var.attrs.get<std::string>("slot_of");
    }
  }
  Sorter sorter(source, registry, updates);
  for (const Op& op : source.ops(kUpdateBlock)) sorter.sort(op);
  return updates;
}

}  // namespace cleave
