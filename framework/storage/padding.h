#pragma once

#include <span>

#include "framework/ir/program.h"
#include "framework/runtime/tensor.h"

// A table's padding id, as every reader of rows treats it.
namespace cleave::variables {

// Gives a table's slot the table's padding id, which may lie outside their bound.
Var with_padding(const Program& program, Var var);
void zero_padding(const Var& table, std::span<const int64_t> ids, Tensor& rows);

}  // namespace cleave::variables
