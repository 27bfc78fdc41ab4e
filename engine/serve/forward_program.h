#pragma once

#include "framework/ir/program.h"

namespace cleave {

// What computes these values in evaluation mode. Block 0 has the ops that depend on no input, and
// block 1 the rest.
Program forward_program(const Program& source, const Names& fetch);

}  // namespace cleave
