#pragma once

#include "framework/ir/program.h"

namespace cleave {

// A stored program, with the types that its ops give today. It need not be well formed.
Program upgraded(Program stored);

}  // namespace cleave
