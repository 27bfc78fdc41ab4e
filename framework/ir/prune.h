#pragma once

#include <span>
#include <vector>

#include "framework/ir/program.h"

namespace cleave {

// The ops, in their order, that the wanted variables depend on, given those in `known`.
std::vector<Op> ops_needed_for(std::span<const Op> ops, const Names& wanted,
                               const Names& known = {});

}  // namespace cleave
