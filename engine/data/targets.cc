#include "engine/data/targets.h"

#include <algorithm>
#include <map>
#include <set>

#include "framework/ir/structural_ops.h"

namespace cleave::data {
namespace {

using NameSet = std::set<std::string>;

// These take a prediction, and then what it is judged by.
bool judges(const Op& op) {
  return op.type == "sigmoid_cross_entropy" || op.type == ops::kAucHistogram || op.type == "pick";
}

// Follows each input to the ops at which it first meets something that is learnt.
class Flow {
 public:
  explicit Flow(const Program& program)
      : program_(program), ops_(program.ops(kForwardBlock)), learnt_(learnt_values(program)) {
    for (const Var& var : program.vars()) {
      if (var.role == Role::kInput) inputs_behind_[var.name] = {var.name};
      if (var.role == Role::kParameter) weights_.insert(var.name);
    }
    for (const Op& op : ops_) follow(op);
    for (size_t place = ops_.size(); place-- > 0;) find_predicting(ops_[place]);
  }

  void sort(NameSet& features, NameSet& targets) const {
    for (const Op& op : ops_) {
      if (!any_among(op.inputs, learnt_)) continue;
      const bool predicts = !judges(op) && is_of_the_model(op);
      for (const std::string& name : op.inputs) {
        const auto behind = inputs_behind_.find(name);
        if (behind == inputs_behind_.end()) continue;
        (predicts ? features : targets).insert(behind->second.begin(), behind->second.end());
      }
    }
  }

 private:
  static bool any_among(const Names& names, const NameSet& set) {
    return std::ranges::any_of(names, [&](const std::string& name) { return set.contains(name); });
  }

  void follow(const Op& op) {
    if (takes_only_shape(op)) return;
    for (const std::string& output : op.outputs) {
      if (op.type == ops::kLookup) weights_.insert(output);
      if (learnt_.contains(output)) continue;
      for (const std::string& name : op.inputs) {
        if (!inputs_behind_.contains(name)) continue;
        const NameSet behind = inputs_behind_.at(name);
        inputs_behind_[output].insert(behind.begin(), behind.end());
      }
    }
  }

  [[nodiscard]] bool compares(const Op& op) const {
    const auto is_fed = [&](const std::string& name) { return inputs_behind_.contains(name); };
    return op.type == "subtract" && std::ranges::any_of(op.inputs, is_fed);
  }

  [[nodiscard]] bool is_of_the_model(const Op& op) const {
    // A sum over the batch can meet a parameter too, where the weights of tasks are learnt.
    const Shape& shape = program_.var(op.outputs[0]).type.shape;
    if (shape.rank() == 0 || shape[0] != kBatch) return false;
    // Rows are compared with a label by a subtraction, and are multiplied by a feature.
    return any_among(op.outputs, predicting_) || (any_among(op.inputs, weights_) && !compares(op));
  }

  void find_predicting(const Op& op) {
    if (judges(op) || op.type == "softmax" || op.type == "log_softmax" || op.type == "sigmoid") {
      predicting_.insert(op.inputs[0]);
    } else if (compares(op) || is_of_the_model(op)) {
      predicting_.insert(op.inputs.begin(), op.inputs.end());
    }
  }

  const Program& program_;
  const std::vector<Op>& ops_;
  NameSet learnt_;                                // what depends on a parameter
  NameSet weights_;                               // parameters and rows
  NameSet predicting_;                            // what a prediction is made from
  std::map<std::string, NameSet> inputs_behind_;  // each value that is not learnt
};

}  // namespace

Names labels_and_weights(const Program& program) {
  NameSet features;
  NameSet targets;
  Flow(program).sort(features, targets);
  // Ids that are looked up, or values that also mask a loss, are features all the same.
  std::erase_if(targets, [&](const std::string& name) { return features.contains(name); });
  if (program.has_var("label")) targets.insert("label");
  return {targets.begin(), targets.end()};
}

}  // namespace cleave::data
