#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "framework/base/error.h"
#include "framework/ir/grad_builder.h"
#include "framework/ir/op_def.h"
#include "framework/runtime/kernel_context.h"

// What the rules and kernels of this folder share. An "array" is a dense or ragged value.
//
// A shape rule settles the known lengths. Two unknown lengths may still differ when running, so a
// kernel that relies on their being equal checks it with one of the expect functions.
namespace cleave::math {

// Shape rules.

// An array of float32 or int64 in which no known length is 0.
const Type& array_input(const ShapeContext& op, int input);
const Type& array_input(const ShapeContext& op, int input, DType dtype);
inline const Type& float_input(const ShapeContext& op, int input) {
  return array_input(op, input, DType::kFloat32);
}
void expect_type(const ShapeContext& op, int input, const Type& type);
// The attribute `axis`, which must be an axis of known length.
int known_axis(const ShapeContext& op, const Type& type);
// A list of known lengths of at least 1.
Shape known_shape(const Ints& lengths);
// The attribute, which must fit a float32.
double finite_attr(const ShapeContext& op, std::string_view name, double fallback);

inline bool is_ragged(const Type& type) { return type.kind == VarKind::kRagged; }
inline Type with_shape(const Type& type, const Shape& shape) {
  return {.kind = type.kind, .dtype = type.dtype, .shape = shape};
}
inline Type with_dtype(const Type& type, DType dtype) {
  return {.kind = type.kind, .dtype = dtype, .shape = type.shape};
}
Shape with_length(Shape shape, int axis, int64_t length);
Shape with_last(const Shape& shape, int64_t length);
Shape appended(Shape shape, int64_t length);
// The axes from `first` up to `end`.
Shape subshape(const Shape& shape, int first, int end);
// How many axes come before the first of known length.
int leading_unknown(const Shape& shape);
inline Ints to_ints(const Shape& shape) { return {shape.begin(), shape.end()}; }

// Gradient rules.

// Sums a gradient over the axes along which a value of this type was broadcast.
std::string sum_to(GradBuilder& g, std::string gradient, const Type& type);

// Kernels.

// The axis of `data` for one of the type: a ragged value's first two axes are one there.
inline int data_axis(const Value& value, int64_t axis) {
  return static_cast<int>(axis) - (value.kind == VarKind::kRagged ? 1 : 0);
}
inline const Shape& shape_of(const KernelContext& op, int input) {
  return op.input(input).data.shape();
}
template <typename T = float>
const T* read(const KernelContext& op, int input) {
  return op.input(input).data.read<T>().data();
}
// Makes the output, with the lists of `like` if that is ragged. The elements are not initialised.
template <typename T = float>
T* make_output(KernelContext& op, const Value& like, const Shape& shape) {
  op.output().index = like.index;
  return op.output().data.reset<T>(shape).data();
}
template <typename T = float>
T* make_output(KernelContext& op, const Value& like) {
  return make_output<T>(op, like, like.data.shape());
}
float* make_zeros(KernelContext& op, const Value& like, const Shape& shape);

void expect_shape(const KernelContext& op, int input, const Shape& shape);
// If both are ragged, each sample's two lists must be equally long.
void expect_same_lists(const Value& a, const Value& b);
// The input has this shape and the lists of `like`.
void expect_like(const KernelContext& op, int input, const Value& like, const Shape& shape);
// The output is the first input, which is not copied.
void pass_through(KernelContext& op);

// A shape seen as [outer, length, inner] around one axis.
struct Around {
  Around(const Shape& shape, int axis)
      : outer(subshape(shape, 0, axis).elements()),
        length(shape[axis]),
        inner(shape.elements(axis + 1)) {}

  int64_t outer;
  int64_t length;
  int64_t inner;
};

// All axes but the last, as one.
inline int64_t leading_rows(const Shape& shape) {
  return subshape(shape, 0, shape.rank() - 1).elements();
}

// Copies `rows` runs of `width` elements. Strides count elements.
void copy_runs(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
               int64_t rows, int64_t width, DType dtype);

}  // namespace cleave::math
