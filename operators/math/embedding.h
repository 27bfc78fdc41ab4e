#pragma once

#include <cstdint>
#include <span>

#include "operators/math/operands.h"

// What gather shares and lookup share with the other kernels that read rows.
namespace cleave::math {

// The type of the rows of one input at the ids or positions of another.
Type gathered_type(const ShapeContext& op, int rows, int positions);

// What a lookup gives for these ids of the table that is its first input.
void read_table(const KernelContext& op, std::span<const int64_t> ids, float* out);

// Throws unless each position is -1 or one of the rows.
void check_positions(std::span<const int64_t> positions, int64_t rows);

// to[i] = rows[positions[i]], or zeros for -1. After each `group` of rows, `gap` floats of `to` are
// left alone.
void gather_rows(float* to, const Tensor& rows, std::span<const int64_t> positions, int64_t group,
                 int64_t gap);

// rows[positions[i]] += from[i], except for -1. The rows of `from` start `step` floats apart.
void scatter_rows(float* rows, int64_t width, std::span<const int64_t> positions, const float* from,
                  int64_t step);

}  // namespace cleave::math
