#pragma once

#include "engine/all_ops.h"
#include "transpiler/plan.h"

namespace cleave {

// Throws, with the op and the reason, if the program cannot be distributed exactly.
inline Plan transpile(Program program, const PlanOptions& options,
                      const PassObserver& observer = {}) {
  return {std::move(program), options, all_ops(), observer};
}

}  // namespace cleave
