#pragma once

#include "operators/math/gemm.h"
#include "operators/math/operands.h"

namespace cleave::math {

// The shape rule and the kernel of matmul, on the first two inputs, for the ops that extend it.
Type matmul_type(const ShapeContext& op);
void matmul(KernelContext& op, const Epilogue& epilogue);

// Of a product that has run, whose first input is not transposed.
int64_t multiplications_of(KernelContext& op);

}  // namespace cleave::math
