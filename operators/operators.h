#pragma once

#include "framework/ir/op_def.h"

namespace cleave {

// Adds every op that computes within one process.
void add_operators(OpRegistry& registry);

}  // namespace cleave
