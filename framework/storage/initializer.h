#pragma once

#include <cstdint>

#include "framework/ir/program.h"
#include "framework/runtime/tensor.h"

namespace cleave {

// Initial values are a function of the seed, the whole variable's name, and the element's index in
// the whole or the row's id. They are the same on every machine and under every placement.

// For a dense variable, or a slice of one.
Tensor initial_value(const Var& var, uint64_t seed);

}  // namespace cleave
