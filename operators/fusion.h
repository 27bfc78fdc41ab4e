#pragma once

#include "framework/ir/op_def.h"
#include "framework/ir/program.h"

namespace cleave {

// A program that gives the same values in fewer passes over memory: chains of ops within a block
// become one op. The temporaries inside a chain are gone, so name in `kept` those that will be
// fetched. The program must be verified and must have its gradients, since fused ops have none.
[[nodiscard]] Program fuse(Program program, const Names& kept, const OpRegistry& registry);

}  // namespace cleave
