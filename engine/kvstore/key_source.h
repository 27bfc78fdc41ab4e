#pragma once

#include <optional>
#include <string>

#include "engine/build/optim.h"

// The programs from which keys are planned: one variable, and its optimizer. Without an optimizer,
// an update replaces the value.
namespace cleave {

// Each key has its own step count and its own rate.
std::string rate_name(const std::string& key);

Program array_source(const std::string& key, const Shape& shape,
                     const std::optional<optim::Optimizer>& optimizer);
Program table_source(const std::string& key, int64_t dim, const TableOptions& options, int64_t seed,
                     const std::optional<optim::Optimizer>& optimizer);

}  // namespace cleave
