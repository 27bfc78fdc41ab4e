#pragma once

#include "operators/math/gemm.h"
#include "operators/math/operands.h"

namespace cleave::math {

// The shape rule and the kernel of matmul, on the first two inputs, for the ops that extend it.
Type matmul_type(const ShapeContext& op);
void matmul(KernelContext& op, const Epilogue& epilogue);

}  // namespace cleave::math
