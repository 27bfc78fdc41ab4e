// Between a list per sample and a dense value.
#include "operators/cuda/gpu_op.h"
#include "operators/cuda/launch.h"
#include "operators/math/shapes.h"

namespace cleave::cuda {
namespace {

struct Lists {
  Lists(GpuOp& op, int input)
      : offsets(op.index(input)),
        samples(op.input(input).samples()),
        width(op.input(input).data.row_size()) {}

  __device__ int64_t sample_of(int64_t entry) const {
    return count_at_most(offsets, samples, entry) - 1;
  }

  const int64_t* offsets;
  int64_t samples;
  int64_t width;
};

void pool(GpuOp& op) {
  const Lists lists(op, 0);
  const float* x = op.in(0);
  float* out = op.out({}, math::shape_of(op, 0).with_rows(lists.samples));
  for_each(op.queue, lists.samples * lists.width, [=] __device__(int64_t i) {
    const int64_t sample = i / lists.width;
    float sum = 0;
    for (int64_t entry = lists.offsets[sample]; entry < lists.offsets[sample + 1]; ++entry) {
      sum += x[(entry * lists.width) + (i % lists.width)];
    }
    out[i] = sum;
  });
}

void pool_grad(GpuOp& op) {
  const Lists lists(op, 1);
  math::expect_shape(op, 0, math::shape_of(op, 1).with_rows(lists.samples));
  const float* dy = op.in(0);
  float* dx = op.out(op.input(1));
  for_each(op.queue, op.size(1), [=] __device__(int64_t i) {
    dx[i] = dy[(lists.sample_of(i / lists.width) * lists.width) + (i % lists.width)];
  });
}

struct Padding {
  Padding(GpuOp& op, int input)
      : lists(op, input),
        length(op.attrs().get<int64_t>("length")),
        keep_last(op.attrs().flag("keep_last")) {}

  // Where an element of the padded value is in the lists, or -1.
  __device__ int64_t source_of(int64_t element) const {
    const int64_t row = element / lists.width;
    const int64_t* bounds = lists.offsets + (row / length);
    const int64_t kept = std::min(length, bounds[1] - bounds[0]);
    if (row % length >= kept) return -1;
    const int64_t first = keep_last ? bounds[1] - kept : bounds[0];
    return ((first + (row % length)) * lists.width) + (element % lists.width);
  }

  Lists lists;
  int64_t length;
  bool keep_last;
};

template <typename T>
void pad(GpuOp& op) {
  const Padding padding(op, 0);
  const auto value = static_cast<T>(op.attrs().get_or<int64_t>("value", 0));
  const T* x = op.in<T>(0);
  T* out = op.out<T>({}, math::padded_shape(op.input(0), op.attrs()));
  for_each(op.queue, op.output().data.size(), [=] __device__(int64_t i) {
    const int64_t source = padding.source_of(i);
    out[i] = source < 0 ? value : x[source];
  });
}

void pad_grad(GpuOp& op) {
  math::expect_shape(op, 0, math::padded_shape(op.input(1), op.attrs()));
  const Padding padding(op, 1);
  const float* dy = op.in(0);
  float* dx = clear(op.queue, op.out(op.input(1)), op.size(1));
  for_each(op.queue, op.size(0), [=] __device__(int64_t i) {
    const int64_t source = padding.source_of(i);
    if (source >= 0) dx[source] = dy[i];
  });
}

}  // namespace

void add_list_kernels(Kernels& kernels) {
  kernels.insert({
      {"pool", pool},
      {"pool_grad", pool_grad},
      {"pad", by_dtype<pad<float>, pad<int64_t>>},
      {"pad_grad", pad_grad},
  });
}

}  // namespace cleave::cuda
