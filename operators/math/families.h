#pragma once

#include <span>

#include "framework/ir/op_def.h"

// The ops that models are made of, with the ops of their gradients. One function for each file.
namespace cleave::math {

using Family = std::span<const OpDef* const>;

Family unary_ops();
Family binary_ops();
Family reduction_ops();
Family layout_ops();
Family product_ops();
Family embedding_ops();
Family list_ops();
Family along_ops();
Family joining_ops();
Family softmax_ops();
Family source_ops();
Family metric_ops();
Family fused_ops();
Family whole_ops();
Family factored_ops();

}  // namespace cleave::math
