#pragma once

#include <cmath>
#include <string_view>
#include <vector>

#include "engine/data/schema.h"

namespace cleave::data {

inline double signed_log(double x) { return std::copysign(std::log(1 + std::abs(x)), x); }

// Throws unless it is auto, standard, log or none.
void check_scaling(std::string_view scaling);

// Sets how a column is scaled from some of its numbers, as suits its role.
void choose_scaling(Column& column, std::vector<double> numbers, std::string_view scaling);

}  // namespace cleave::data
