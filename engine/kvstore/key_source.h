#pragma once

#include <optional>
#include <string>

#include "engine/build/optim.h"

// The programs from which keys are planned: one variable, and its optimizer. Without an optimizer,
// an update replaces the value.
namespace cleave {

Program array_source(const std::string& key, const Shape& shape,
                     const std::optional<optim::Optimizer>& optimizer);
Program table_source(const std::string& key, int64_t dim, const TableOptions& options, int64_t seed,
                     const std::optional<optim::Optimizer>& optimizer);

// What stands in the place of a plan for the store itself, which holds no variable.
Program store_program(Attrs plan_attrs, int pserver);

}  // namespace cleave
