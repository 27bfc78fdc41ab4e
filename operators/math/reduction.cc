#include <algorithm>
#include <array>

#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "operators/math/broadcast.h"
#include "operators/math/families.h"
#include "operators/math/operands.h"
#include "operators/math/shapes.h"

namespace cleave::math {
namespace {

// `first_axis` is the type's axis that the shape starts with.
Shape reduced(const Shape& shape, const Ints& axes, bool keepdims, int first_axis = 0) {
  Shape result;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (!std::ranges::binary_search(axes, axis + first_axis)) {
      result.push_back(shape[axis]);
    } else if (keepdims) {
      result.push_back(1);
    }
  }
  return result;
}

Type sum_type(const ShapeContext& op, int input) {
  const Type& type = float_input(op, input);
  const auto& axes = op.attrs().get<Ints>("axes");
  int64_t previous = -1;
  for (const int64_t axis : axes) {
    if (axis < 0 || axis >= type.shape.rank()) fail("there is no axis {}", axis);
    if (axis <= previous) fail("the axes must be distinct and in order");
    if (is_ragged(type) && axis < 2) fail("lists must be pooled before axis {} is summed", axis);
    previous = axis;
  }
  finite_attr(op, "scale", 1);
  return with_shape(type, reduced(type.shape, axes, op.attrs().flag("keepdims")));
}

// A value beside its sum, which is operand `a` of the walk.
struct Sum {
  Sum(const Value& x, const Attrs& attrs)
      : shape(summed_shape(x, attrs, attrs.flag("keepdims"))),
        walk(x.data.shape(), broadcast_strides(summed_shape(x, attrs, true), x.data.shape()), {}),
        scale(static_cast<float>(attrs.get_or("scale", 1.0))) {}

  Shape shape;
  Walk walk;
  float scale;
};

// Adds the rows to `sums`, in order, with each sum in a register meanwhile.
void add_rows(float* sums, const float* x, int64_t rows, int64_t width) {
  constexpr int64_t kRowsAtOnce = 64;  // which stay in cache
  for (; rows > 0; rows -= kRowsAtOnce, x += kRowsAtOnce * width) {
    for_each_wide_piece(width, [=, count = std::min(rows, kRowsAtOnce)](auto&& piece, int64_t at) {
      piece.load(sums + at);
      for (int64_t row = 0; row < count; ++row) piece.add(x + (row * width) + at);
      piece.store(sums + at);
    });
  }
}

void reduce_sum(KernelContext& op) {
  const Sum sum(op.input(0), op.attrs());
  const float* x = read(op, 0);
  float* out = make_zeros(op, op.input(0), sum.shape);
  const int64_t size = sum.shape.elements();
  vectorized([=, walk = sum.walk, scale = sum.scale] {
    const int64_t length = walk.run_length();
    if (walk.step_a() == 0) {
      walk.for_each_run([=](int64_t at, int64_t in_sum, int64_t /*unused*/) {
        out[in_sum] += sum_of_row(x + at, length);
      });
    } else {
      walk.for_each_plane([&](int64_t at, int64_t in_sum, int64_t /*unused*/) {
        add_rows(out + in_sum, x + at, walk.runs_per_plane(), length);
      });
    }
    if (scale == 1) return;
    for (int64_t i = 0; i < size; ++i) out[i] *= scale;
  });
}

// (x) {axes, keepdims?, scale?} -> scale times the sum along the axes.
constexpr OpDef kReduceSum{
    .name = "reduce_sum",
    .traits = kSumsBatch | kLinear,
    .infer = [](ShapeContext& op) { op.add_output(sum_type(op, 0)); },
    .gradient =
        [](GradBuilder& g) {
          g.add_grad(0, g.emit("reduce_sum_grad", {g.grad(), g.input(0)}, g.attrs()));
        },
    .kernel = reduce_sum,
};

void spread(KernelContext& op) {
  const Sum sum(op.input(1), op.attrs());
  expect_like(op, 0, op.input(1), sum.shape);
  const float* dy = read(op, 0);
  float* dx = make_output(op, op.input(1));
  vectorized([=, walk = sum.walk, scale = sum.scale] {
    walk.for_each_run([&](int64_t at, int64_t in_sum, int64_t /*unused*/) {
      if (walk.step_a() == 0) {
        for_each_element(walk.run_length(),
                         [=, each = dy[in_sum] * scale](int64_t i) { dx[at + i] = each; });
      } else {
        for_each_element(walk.run_length(),
                         [=](int64_t i) { dx[at + i] = dy[in_sum + i] * scale; });
      }
    });
  });
}

// (the sum's gradient, x) {as reduce_sum} -> that gradient, spread over the shape of x.
constexpr OpDef kReduceSumGrad{
    .name = "reduce_sum_grad",
    .min_inputs = 2,
    .traits = kLinearInFirst,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 0, sum_type(op, 1));
          op.add_output(op.input(1));
        },
    .kernel = spread,
};

constexpr std::array kReductionOps{&kReduceSum, &kReduceSumGrad};

}  // namespace

Shape summed_shape(const Value& x, const Attrs& attrs, bool keepdims) {
  return reduced(x.data.shape(), attrs.get<Ints>("axes"), keepdims, -data_axis(x, 0));
}

Family reduction_ops() { return kReductionOps; }

}  // namespace cleave::math
