#pragma once

#include "framework/ir/op_def.h"

// framework/ir/structural_ops.h says what each of these ops does.
namespace cleave {

// fill, identity, count, check_finite, check_weights, skip_if_zero, increment
void add_step_ops(OpRegistry& registry);
// sum, shares, merge
void add_merging_ops(OpRegistry& registry);
// deduplicate, as_sparse, split_ids, merge_ids, split
void add_routing_ops(OpRegistry& registry);

// For shape rules: throws unless the input is dense, of this dtype, and of one element.
void expect_scalar(const ShapeContext& op, int input, DType dtype);

}  // namespace cleave
