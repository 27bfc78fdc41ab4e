#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "framework/ir/op_def.h"
#include "framework/ir/program.h"

namespace cleave {

// A float32 scalar, and the variables whose gradients are wanted of it.
struct Objective {
  std::string loss;
  Names targets;
};

// Adds the target to the objective of that loss, which is appended if it is new.
void add_target(std::vector<Objective>& objectives, const std::string& loss,
                const std::string& target);

// What the parameters' `minimizes` attributes ask for, in order of declaration.
std::vector<Objective> objectives_of(const Program& program);

// The variables through which a gradient flows from the loss to a target, both ends included.
std::set<std::string> active_variables(const Program& program, std::span<const Op> forward,
                                       const Objective& objective, const OpRegistry& registry);

// Appends to `block` the ops that give grad_name(target) for each target that its loss depends on.
// The other targets get no gradient. No target may be in two objectives. `forward` must not point
// into the program.
void append_backward(Program& program, std::span<const Op> forward,
                     std::span<const Objective> objectives, std::string_view block,
                     const OpRegistry& registry);

// The program with its backward block made anew from its forward block and objectives_of, and
// with no update block.
Program differentiate(const Program& program, const OpRegistry& registry);

}  // namespace cleave
