#pragma once

#include <map>
#include <string>
#include <vector>

#include "framework/ir/op_def.h"
#include "framework/ir/program.h"

namespace cleave {

// The update block, sorted by where its ops can run.
struct Updates {
  // The parameters and tables that have a gradient, in order of declaration.
  Names trained;
  // The parameter that each parameter, slot and gradient belongs to, and all that is made of them.
  std::map<std::string, std::string, std::less<>> owners;
  // Sums over the rows of all gradients, such as a global norm.
  std::vector<Op> measures;
  // The rest: what every pserver runs once a step, and what runs on each slice of a parameter.
  std::vector<Op> scalar;
  std::map<std::string, std::vector<Op>, std::less<>> of_parameter;
};

// Throws if an op would give another result on slices than on the whole.
Updates find_updates(const Program& source, const OpRegistry& registry);

}  // namespace cleave
