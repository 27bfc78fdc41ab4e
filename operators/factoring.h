#pragma once

#include "framework/ir/op_def.h"
#include "framework/ir/program.h"

namespace cleave {

// A program that multiplies each distinct gathered row by a trained weight once, instead of once
// for each sample, in both directions. Sums are then made in another order, so results differ by
// rounding. `kept` names the temporaries that will be fetched, and changes no value.
// The program must be verified and must have its gradients, and is best fused afterwards.
[[nodiscard]] Program factor(Program program, const Names& kept, const OpRegistry& registry);

}  // namespace cleave
