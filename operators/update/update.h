#pragma once

#include "framework/ir/op_def.h"

// The ops of the update block. docs/optimizers.md gives their formulas.
namespace cleave {

// (w, gradient, rate, slots...) -> w and the slots, in place.
void add_optimizer_ops(OpRegistry& registry);
// (rate, step) -> the rate for that step, which counts from 1.
void add_schedule_ops(OpRegistry& registry);
// clip_gradient; and sum_squares, clip_factor and shrink_gradient, which clip by global norm.
void add_clipping_ops(OpRegistry& registry);

// Throws, naming the attribute and its range, unless all are valid settings of these ops.
void check_update_settings(const Attrs& settings);

}  // namespace cleave
