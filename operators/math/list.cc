// Between a list per sample and a dense value.
#include <algorithm>
#include <array>
#include <cstring>

#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "operators/math/families.h"
#include "operators/math/operands.h"
#include "operators/math/shapes.h"

namespace cleave::math {
namespace {

// The dense type with `length` in place of the lists' axis, or with no such axis.
Type without_lists(const ShapeContext& op, int input, std::optional<int64_t> length = {}) {
  const Type& type = array_input(op, input);
  if (!is_ragged(type)) fail("'{}' must be a list per sample", op.input_var(input).name);
  Shape shape{kBatch};
  if (length) shape.push_back(*length);
  for (int axis = 2; axis < type.shape.rank(); ++axis) shape.push_back(type.shape[axis]);
  return dense(shape, type.dtype);
}

void pool(KernelContext& op) {
  const Value& x = op.input(0);
  const auto offsets = x.index.read<int64_t>();
  const int64_t width = x.data.row_size();
  const float* entries = read(op, 0);
  float* out = make_zeros(op, {}, x.data.shape().with_rows(x.samples()));
  vectorized([=] {
    for (int64_t sample = 0; sample + 1 < std::ssize(offsets); ++sample) {
      for (int64_t i = offsets[sample]; i < offsets[sample + 1]; ++i) {
        add_row(out + (sample * width), entries + (i * width), width);
      }
    }
  });
}

// (ragged) -> the sum of each list.
constexpr OpDef kPool{
    .name = "pool",
    .traits = kLinear,
    .infer =
        [](ShapeContext& op) {
          float_input(op, 0);
          op.add_output(without_lists(op, 0));
        },
    .gradient = [](GradBuilder& g) { g.add_grad(0, g.emit("pool_grad", {g.grad(), g.input(0)})); },
    .kernel = pool,
};

void pool_grad(KernelContext& op) {
  const Value& x = op.input(1);
  expect_shape(op, 0, x.data.shape().with_rows(x.samples()));
  const auto offsets = x.index.read<int64_t>();
  const int64_t width = x.data.row_size();
  const float* dy = read(op, 0);
  float* dx = make_output(op, x);
  vectorized([=] {
    for (int64_t sample = 0; sample + 1 < std::ssize(offsets); ++sample) {
      for (int64_t i = offsets[sample]; i < offsets[sample + 1]; ++i) {
        copy_row(dx + (i * width), dy + (sample * width), width);
      }
    }
  });
}

// (the sums' gradient, ragged) -> that gradient for each entry.
constexpr OpDef kPoolGrad{
    .name = "pool_grad",
    .min_inputs = 2,
    .traits = kLinearInFirst,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 0, without_lists(op, 1));
          op.add_output(float_input(op, 1));
        },
    .kernel = pool_grad,
};

Type padded_type(const ShapeContext& op, int input) {
  constexpr int64_t kMaxLength = int64_t{1} << 24;
  const int64_t length = op.attrs().get<int64_t>("length");
  if (length < 1 || length > kMaxLength) fail("the length must be from 1 to {}", kMaxLength);
  std::ignore = op.attrs().flag("keep_last");
  std::ignore = op.attrs().get_or<int64_t>("value", 0);
  return without_lists(op, input, length);
}

// Calls visit(position when padded, position in the lists, elements) for what is kept of each list.
template <typename Visit>
void for_each_kept(const Value& x, const Attrs& attrs, Visit visit) {
  const int64_t length = attrs.get<int64_t>("length");
  const bool keep_last = attrs.flag("keep_last");
  const auto offsets = x.index.read<int64_t>();
  const int64_t width = x.data.row_size();
  for (int64_t sample = 0; sample < x.samples(); ++sample) {
    const int64_t count = std::min(length, offsets[sample + 1] - offsets[sample]);
    const int64_t first = keep_last ? offsets[sample + 1] - count : offsets[sample];
    visit(sample * length * width, first * width, count * width);
  }
}

template <typename T>
void pad(KernelContext& op) {
  const Shape shape = padded_shape(op.input(0), op.attrs());
  const T* x = read<T>(op, 0);
  T* out = make_output<T>(op, {}, shape);
  std::fill_n(out, shape.elements(), static_cast<T>(op.attrs().get_or<int64_t>("value", 0)));
  for_each_kept(op.input(0), op.attrs(), [=](int64_t padded, int64_t listed, int64_t count) {
    std::copy_n(x + listed, count, out + padded);
  });
}

// (ragged) {length, value?, keep_last?} -> each list cut to that length, or filled up at its end.
constexpr OpDef kPad{
    .name = "pad",
    .infer = [](ShapeContext& op) { op.add_output(padded_type(op, 0)); },
    .gradient =
        [](GradBuilder& g) {
          g.add_grad(0, g.emit("pad_grad", {g.grad(), g.input(0)}, g.attrs()));
        },
    .kernel =
        [](KernelContext& op) {
          (op.input(0).data.dtype() == DType::kFloat32 ? pad<float> : pad<int64_t>)(op);
        },
};

constexpr OpDef kPadGrad{
    .name = "pad_grad",
    .min_inputs = 2,
    .traits = kLinearInFirst,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 0, padded_type(op, 1));
          op.add_output(float_input(op, 1));
        },
    .kernel =
        [](KernelContext& op) {
          const Value& x = op.input(1);
          expect_shape(op, 0, padded_shape(x, op.attrs()));
          const float* dy = read(op, 0);
          float* dx = make_zeros(op, x, x.data.shape());
          for_each_kept(x, op.attrs(), [=](int64_t padded, int64_t listed, int64_t count) {
            std::copy_n(dy + padded, count, dx + listed);
          });
        },
};

constexpr std::array kListOps{&kPool, &kPoolGrad, &kPad, &kPadGrad};

}  // namespace

Shape padded_shape(const Value& x, const Attrs& attrs) {
  Shape shape{x.samples(), attrs.get<int64_t>("length")};
  for (int axis = 1; axis < x.data.shape().rank(); ++axis) shape.push_back(x.data.shape()[axis]);
  return shape;
}

Family list_ops() { return kListOps; }

}  // namespace cleave::math
