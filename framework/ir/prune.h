#pragma once

#include <span>
#include <vector>

#include "framework/ir/program.h"

namespace cleave {

// The ops, in their order, that the wanted variables depend on, given those in `known`.
std::vector<Op> ops_needed_for(std::span<const Op> ops, const Names& wanted,
                               const Names& known = {});

// The ops, with each if_training as the identity of the input that it chooses.
std::vector<Op> in_mode(std::span<const Op> ops, bool training);

}  // namespace cleave
