#pragma once

#include <string>

#include "transpiler/inspect/traffic.h"
#include "transpiler/plan.h"

namespace cleave {

// "2 trainers, 3 pservers, sync"
std::string title_of(const Plan& plan);

// For people: how gradients merge, where each variable lives, memory, and bytes per step.
std::string explain(const Plan& plan, const Workload& workload = {});

}  // namespace cleave
