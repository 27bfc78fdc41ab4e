#pragma once

#include <string>

#include "transpiler/plan.h"

namespace cleave {

// A Graphviz graph of the blocks of trainer 0 and of the first few pservers, with the messages
// between them. Long lists and lines are cut short.
std::string to_dot(const Plan& plan);

}  // namespace cleave
