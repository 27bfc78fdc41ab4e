#pragma once

#include <set>
#include <string>

#include "framework/ir/op_def.h"
#include "framework/ir/program.h"
#include "transpiler/analysis/batch_flow.h"
#include "transpiler/analysis/layout.h"
#include "transpiler/analysis/merging.h"
#include "transpiler/analysis/updates.h"
#include "transpiler/options.h"

namespace cleave {

inline std::string on_trainer(const std::string& name, int trainer) {
  return name + ".trainer_" + std::to_string(trainer);
}

inline std::string on_pserver(const std::string& name, int pserver) {
  return name + ".pserver_" + std::to_string(pserver);
}

[[noreturn]] void refuse(const Op& op, std::string_view reason);

// All that the passes of every role must agree on.
struct Analysis {
  // Throws, with the op and the reason, if the program cannot be distributed exactly.
  Analysis(Program program, const PlanOptions& options, const OpRegistry& registry);

  // Whether the trainers' gradients for this parameter make a weighted mean, and not a sum.
  [[nodiscard]] bool is_weighted(const std::string& parameter) const {
    return merging.rule == MergeRule::kWeighted && !source.var(parameter).attrs.flag("tally");
  }
  [[nodiscard]] bool reduces() const {
    return options.merges() && merging.rule == MergeRule::kReduce;
  }
  [[nodiscard]] bool joins() const { return options.merges() && merging.joins; }
  // Whether the measures are of merged gradients, so that only the pservers can take them.
  [[nodiscard]] bool relays_measures() const {
    return options.merges() && !updates.measures.empty();
  }
  // What a trainer calls its own part of a value that the pservers merge.
  [[nodiscard]] std::string from_trainer(const std::string& name, int trainer) const {
    return options.merges() ? on_trainer(name, trainer) : name;
  }

  [[nodiscard]] Names on_each_pserver(const std::string& name) const;
  [[nodiscard]] const std::vector<Slice>& slices(const std::string& parameter) const {
    return layout.at(parameter);
  }
  // The pservers that own some of the gradients that a measure sums.
  [[nodiscard]] std::set<int> pservers_of(const Op& measure) const;

  Program source;
  PlanOptions options;
  const OpRegistry* registry;
  BatchFlow flow;
  Merging merging;
  Updates updates;
  Layout layout;
  Attrs plan_attrs;         // the options and the fingerprint
  bool takes_rows = false;  // trainers can also push and pull single rows of dense parameters
};

// A value of the joined batches.
inline std::string over_all(const std::string& name) { return name + "@ALL"; }

// The samples in a trainer's batch, which the reduce phase adds up with the batch sums.
inline constexpr const char* kSamplesVar = "@SAMPLES";

}  // namespace cleave
