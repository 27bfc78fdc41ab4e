#pragma once

#include "framework/ir/op_def.h"

namespace cleave {

// Every op that a program may use.
const OpRegistry& all_ops();

}  // namespace cleave
