#pragma once

#include "framework/ir/op_def.h"
#include "framework/ir/program.h"

namespace cleave {

// Throws an Error that names the variable, or the block and op, if the program is malformed.
// A program that passes can be compiled and run without undefined behaviour.
void verify(const Program& program, const OpRegistry& registry);

}  // namespace cleave
