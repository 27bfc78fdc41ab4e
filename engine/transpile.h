#pragma once

#include "transpiler/plan.h"

namespace cleave {

// Throws, with the op and the reason, if the program cannot be distributed exactly.
Plan transpile(Program program, const PlanOptions& options, const PassObserver& observer = {});

}  // namespace cleave
