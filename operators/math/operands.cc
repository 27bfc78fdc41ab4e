#include "operators/math/operands.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "framework/base/rows.h"
#include "framework/base/simd.h"

namespace cleave::math {

const Type& array_input(const ShapeContext& op, int input) {
  const Var& var = op.input_var(input);
  const Type& type = var.type;
  if (var.is_table()) fail("'{}' is a table, which only lookup can read", var.name);
  if (type.kind != VarKind::kDense && !is_ragged(type)) {
    fail("'{}' must be dense or ragged", var.name);
  }
  if (type.dtype != DType::kFloat32 && type.dtype != DType::kInt64) {
    fail("'{}' must be float32 or int64", var.name);
  }
  if (std::ranges::count(type.shape, 0) > 0) fail("'{}' has an axis of length 0", var.name);
  return type;
}

const Type& array_input(const ShapeContext& op, int input, DType dtype) {
  const Type& type = array_input(op, input);
  if (type.dtype != dtype) {
    fail("'{}' must be {}; nn.cast converts it", op.input_var(input).name, to_string(dtype));
  }
  return type;
}

void expect_type(const ShapeContext& op, int input, const Type& type) {
  if (op.input(input) != type) fail("'{}' must be {}", op.input_var(input).name, to_string(type));
}

int known_axis(const ShapeContext& op, const Type& type) {
  const int64_t axis = op.attrs().get<int64_t>("axis");
  if (axis < 0 || axis >= type.shape.rank()) fail("there is no axis {}", axis);
  if (type.shape[static_cast<int>(axis)] < 0) fail("axis {} must have a known length", axis);
  return static_cast<int>(axis);
}

Shape known_shape(const Ints& lengths) {
  const Shape shape(lengths);
  if (std::ranges::any_of(shape, [](int64_t length) { return length < 1; })) {
    fail("every length of {} must be known and at least 1", to_string(shape));
  }
  std::ignore = shape.elements();
  return shape;
}

double finite_attr(const ShapeContext& op, std::string_view name, double fallback) {
  const double value = op.attrs().get_or(name, fallback);
  if (!fits_float32(value)) fail("{} must be a finite float32, got {}", name, value);
  return value;
}

Shape with_length(Shape shape, int axis, int64_t length) {
  shape[axis] = length;
  return shape;
}

Shape with_last(const Shape& shape, int64_t length) {
  return with_length(shape, shape.rank() - 1, length);
}

Shape appended(Shape shape, int64_t length) {
  shape.push_back(length);
  return shape;
}

Shape subshape(const Shape& shape, int first, int end) {
  return Shape(std::span(shape.begin() + first, shape.begin() + end));
}

int leading_unknown(const Shape& shape) {
  int axis = 0;
  while (axis < shape.rank() && shape[axis] < 0) ++axis;
  return axis;
}

std::string sum_to(GradBuilder& g, std::string gradient, const Type& type) {
  if (is_ragged(g.type_of(gradient)) && !is_ragged(type)) gradient = g.emit("pool", {gradient});
  const Shape from = g.type_of(gradient).shape;
  const int added = from.rank() - type.shape.rank();
  Ints axes;
  for (int axis = 0; axis < from.rank(); ++axis) {
    if (axis < added || from[axis] != type.shape[axis - added]) axes.push_back(axis);
  }
  if (axes.empty()) return gradient;
  Attrs attrs{{"axes", axes}};
  if (std::ssize(axes) > added) attrs.set("keepdims", true);
  gradient = g.emit("reduce_sum", {gradient}, attrs);
  if (g.type_of(gradient) == type) return gradient;
  return g.emit("reshape", {gradient}, {{"shape", to_ints(type.shape)}});
}

float* make_zeros(KernelContext& op, const Value& like, const Shape& shape) {
  float* out = make_output(op, like, shape);
  std::fill_n(out, shape.elements(), 0.0F);
  return out;
}

void expect_shape(const KernelContext& op, int input, const Shape& shape) {
  if (shape_of(op, input) != shape) {
    fail("'{}' must have the shape {}, but it has {}", op.input_var(input).name, to_string(shape),
         to_string(shape_of(op, input)));
  }
}

void expect_same_lists(const Value& a, const Value& b) {
  if (a.kind != VarKind::kRagged || b.kind != VarKind::kRagged) return;
  const auto left = a.index.read<int64_t>();
  const auto right = b.index.read<int64_t>();
  if (left.size() != right.size()) fail("got {} lists and {}", a.samples(), b.samples());
  const auto [in_left, in_right] = std::ranges::mismatch(left, right);
  if (in_left == left.end()) return;
  fail("the lists of sample {} differ in length: {} and {}", in_left - left.begin() - 1,
       in_left[0] - in_left[-1], in_right[0] - in_right[-1]);
}

void expect_like(const KernelContext& op, int input, const Value& like, const Shape& shape) {
  expect_same_lists(op.input(input), like);
  expect_shape(op, input, shape);
}

void pass_through(KernelContext& op) { op.output() = op.input(0); }

void copy_runs(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
               int64_t rows, int64_t width, DType dtype) {
  // Rows are moved as bytes, so an int64 can pass as two floats.
  const auto words = static_cast<int64_t>(size_of(dtype) / sizeof(float));
  auto* target = reinterpret_cast<float*>(to);
  const auto* source = reinterpret_cast<const float*>(from);
  vectorized([=] {
    for (int64_t row = 0; row < rows; ++row) {
      for_each_element(width * words, [to = target + (row * to_stride * words),
                                       from = source + (row * from_stride * words)](int64_t i) {
        to[i] = from[i];
      });
    }
  });
}

}  // namespace cleave::math
