// Ops that rearrange elements within each sample.
#include <numeric>
#include <vector>

#include "framework/ir/structural_ops.h"
#include "operators/cuda/gpu_op.h"
#include "operators/cuda/launch.h"
#include "operators/cuda/mapping.h"
#include "operators/math/operands.h"

namespace cleave::cuda {
namespace {

using math::Around;
using math::shape_of;
using math::with_length;

int64_t integer(const GpuOp& op, std::string_view name) { return op.attrs().get<int64_t>(name); }

int axis_of(const GpuOp& op) { return math::data_axis(op.input(0), integer(op, "axis")); }

template <typename T>
void transpose(GpuOp& op) {
  const Value& x = op.input(0);
  const math::Strides own = math::broadcast_strides(x.data.shape(), x.data.shape());
  Shape shape;
  math::Strides strides{};
  for (const int64_t axis : op.attrs().get<Ints>("axes")) {
    const int from = math::data_axis(x, axis);
    if (from < 0) continue;
    strides[shape.rank()] = own[from];
    shape.push_back(x.data.shape()[from]);
  }
  const Mapping source(shape, strides);
  const T* in = op.in<T>(0);
  T* out = op.out<T>(x, shape);
  for_each(op.queue, op.size(0), [=] __device__(int64_t i) { out[i] = in[source(i)]; });
}

// Some places along the op's axis, which has `length` of them.
struct Places {
  int64_t length;
  int64_t first;
};

// Copies `count` places from an input to the output.
template <typename T>
void copy_places(GpuOp& op, T* out, Places to, int input, int64_t first, int64_t count) {
  const Around from(shape_of(op, input), axis_of(op));
  const T* in = op.in<T>(input);
  const int64_t run = count * from.inner;
  for_each(op.queue, from.outer * run, [=] __device__(int64_t i) {
    const int64_t outer = i / run;
    out[(((outer * to.length) + to.first) * from.inner) + (i % run)] =
        in[(((outer * from.length) + first) * from.inner) + (i % run)];
  });
}

template <typename T>
void concat(GpuOp& op) {
  const int axis = axis_of(op);
  Places to{op.output_var().type.shape[static_cast<int>(integer(op, "axis"))], 0};
  T* out = op.out<T>(op.input(0), with_length(shape_of(op, 0), axis, to.length));
  for (int i = 0; i < op.inputs(); ++i) {
    const int64_t length = shape_of(op, i)[axis];
    math::expect_like(op, i, op.input(0), with_length(shape_of(op, 0), axis, length));
    copy_places(op, out, to, i, 0, length);
    to.first += length;
  }
}

template <typename T>
void slice(GpuOp& op) {
  const int64_t count = integer(op, "stop") - integer(op, "start");
  T* out = op.out<T>(op.input(0), with_length(shape_of(op, 0), axis_of(op), count));
  copy_places(op, out, {count, 0}, 0, integer(op, "start"), count);
}

Shape whole_shape(const GpuOp& op) {
  return with_length(shape_of(op, 0), axis_of(op), integer(op, "length"));
}

void slice_grad(GpuOp& op) {
  const Shape shape = whole_shape(op);
  float* out = clear(op.queue, op.out(op.input(0), shape), shape.elements());
  copy_places(op, out, {integer(op, "length"), integer(op, "start")}, 0, 0,
              shape_of(op, 0)[axis_of(op)]);
}

template <typename T>
void take(GpuOp& op) {
  const auto& listed = op.attrs().get<Ints>("indices");
  const Array<int64_t> uploaded(op.queue, listed);
  const int64_t* indices = uploaded.data();
  const int64_t count = std::ssize(listed);
  const Around whole(shape_of(op, 0), axis_of(op));
  const T* x = op.in<T>(0);
  T* out = op.out<T>(op.input(0), with_length(shape_of(op, 0), axis_of(op), count));
  for_each(op.queue, op.output().data.size(), [=] __device__(int64_t i) {
    const int64_t row = i / whole.inner;
    out[i] = x[(((row / count * whole.length) + indices[row % count]) * whole.inner) +
               (i % whole.inner)];
  });
}

// An index can recur, so each place of the whole adds up those that were taken from it.
void take_grad(GpuOp& op) {
  const auto& indices = op.attrs().get<Ints>("indices");
  const int64_t count = std::ssize(indices);
  const Around whole(whole_shape(op), axis_of(op));
  Ints lists(whole.length + 1 + count);  // where each place's takers start, and then all of them
  for (const int64_t index : indices) ++lists[index];
  std::partial_sum(lists.begin(), lists.end() - count, lists.begin());
  for (int64_t i = count - 1; i >= 0; --i) lists[whole.length + 1 + --lists[indices[i]]] = i;
  const Array<int64_t> uploaded(op.queue, lists);
  const int64_t* starts = uploaded.data();
  const int64_t* takers = starts + whole.length + 1;
  const float* dy = op.in(0);
  float* dx = op.out(op.input(0), whole_shape(op));
  for_each(op.queue, op.output().data.size(), [=] __device__(int64_t i) {
    const int64_t place = i / whole.inner % whole.length;
    const float* part =
        dy + (i / whole.inner / whole.length * count * whole.inner) + (i % whole.inner);
    float sum = 0;
    for (int64_t at = starts[place]; at < starts[place + 1]; ++at)
      sum += part[takers[at] * whole.inner];
    dx[i] = sum;
  });
}

}  // namespace

void add_layout_kernels(Kernels& kernels) {
  kernels.insert({
      {"transpose", by_dtype<transpose<float>, transpose<int64_t>>},
      {ops::kConcat, by_dtype<concat<float>, concat<int64_t>>},
      {"slice", by_dtype<slice<float>, slice<int64_t>>},
      {"slice_grad", slice_grad},
      {"take", by_dtype<take<float>, take<int64_t>>},
      {"take_grad", take_grad},
  });
}

}  // namespace cleave::cuda
