#include <optional>

#include "operators/cuda/gpu_op.h"
#include "operators/cuda/launch.h"
#include "operators/cuda/mapping.h"
#include "operators/math/shapes.h"
#include "operators/math/unary.h"

namespace cleave::cuda {
namespace {

using math::Matrix;
using math::shape_of;
using math::with_last;

// An input with all axes but the last as rows.
Matrix as_matrix(GpuOp& op, int input) {
  const Shape& shape = shape_of(op, input);
  return {op.in(input), math::leading_rows(shape), shape.back()};
}

float* product(GpuOp& op) {
  const Matrix a = as_matrix(op, 0);
  const Matrix b = as_matrix(op, 1).transposed(op.attrs().flag("transpose_b"));
  float* out = op.out(op.input(0), with_last(shape_of(op, 0), b.columns));
  op.blas.multiply(a, b, out);
  return out;
}

void matmul(GpuOp& op) { product(op); }

void linear(GpuOp& op) {
  float* out = product(op);
  const float* bias = op.in(2);
  const int64_t width = op.size(2);
  const bool relu = op.attrs().flag("relu");
  for_each(op.queue, op.output().data.size(), [=] __device__(int64_t i) {
    const float sum = out[i] + bias[i % width];
    out[i] = relu ? math::Relu::value(sum) : sum;
  });
}

void gated_matmul(GpuOp& op) {
  math::expect_like(op, 2, op.input(0), with_last(shape_of(op, 0), shape_of(op, 2).back()));
  float* out = product(op);
  const float* gate = op.in(2);
  for_each(op.queue, op.size(2),
           [=] __device__(int64_t i) { out[i] = math::Relu::gradient(gate[i], out[i]); });
}

void outer_sum(GpuOp& op) {
  const Matrix a = as_matrix(op, 0);
  const Matrix b = as_matrix(op, 1);
  math::expect_like(op, 1, op.input(0), with_last(shape_of(op, 0), b.columns));
  op.blas.multiply(a.transposed(), b, op.out({}, {a.columns, b.columns}));
}

// An input's matrices for the products of a batch, one step apart.
struct Operand {
  Matrix first;
  int64_t step;
  std::optional<Array<float>> repeated;
};

Operand line_up(GpuOp& op, int input, const math::Stack& stack, const Shape& leading) {
  const float* x = op.in(input);
  const int64_t size = stack.first.rows * stack.first.columns;
  if (stack.leading.elements() == 1) return {stack.at(x, 0), 0};
  if (stack.leading.elements() == leading.elements()) return {stack.at(x, 0), size};
  const Mapping source = Mapping::broadcast(stack.leading, leading);
  const Array<float> repeated(op.queue, leading.elements() * size);
  float* to = repeated.data();
  for_each(op.queue, leading.elements() * size,
           [=] __device__(int64_t i) { to[i] = x[(source(i / size) * size) + (i % size)]; });
  return {stack.at(to, 0), size, repeated};
}

void batch_matmul(GpuOp& op) {
  const math::Stack left(shape_of(op, 0), op.attrs().flag("transpose_a"));
  const math::Stack right(shape_of(op, 1), op.attrs().flag("transpose_b"));
  const Shape leading = math::broadcast(left.leading, right.leading);
  const Operand a = line_up(op, 0, left, leading);
  const Operand b = line_up(op, 1, right, leading);
  float* out = op.out({}, math::appended(math::appended(leading, a.first.rows), b.first.columns));
  op.blas.multiply(a.first, b.first, out, {leading.elements(), a.step, b.step});
}

void pairwise_dot(GpuOp& op) {
  const Matrix a = as_matrix(op, 0);
  const Matrix b = as_matrix(op, 1);
  op.blas.multiply(a, b.transposed(), op.out({}, {a.rows, b.rows}));
}

void pairwise_dot_grad(GpuOp& op) {
  const Matrix a = as_matrix(op, 0).transposed(op.attrs().flag("transpose_a"));
  const Matrix b = as_matrix(op, 1);
  math::expect_shape(op, 1, {a.columns, b.columns});
  op.blas.multiply(a, b, op.out({}, {a.rows, b.columns}));
}

}  // namespace

void add_product_kernels(Kernels& kernels) {
  kernels.insert({
      {"matmul", matmul},
      {"linear", linear},
      {"gated_matmul", gated_matmul},
      {"outer_sum", outer_sum},
      {"batch_matmul", batch_matmul},
      {"pairwise_dot", pairwise_dot},
      {"pairwise_dot_grad", pairwise_dot_grad},
  });
}

}  // namespace cleave::cuda
