#pragma once

#include "framework/ir/program.h"

namespace cleave::data {

// The inputs that a program judges its predictions by, and does not make them from.
Names labels_and_weights(const Program& program);

}  // namespace cleave::data
