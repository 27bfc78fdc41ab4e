// Ops along one axis of each sample. A thread has one column of one run.
#include "operators/cuda/checks.h"
#include "operators/cuda/gpu_op.h"
#include "operators/cuda/launch.h"
#include "operators/math/along.h"
#include "operators/math/binary.h"

namespace cleave::cuda {
namespace {

math::Runs runs_of(GpuOp& op) {
  return {op.input(0), op.attrs(), op.input(0).kind == VarKind::kRagged ? op.index(0) : nullptr};
}

// The positions of a thread's elements.
struct Column {
  __device__ Column(const math::Runs& runs, int64_t thread)
      : first((runs.first_row(thread / runs.width) * runs.width) + (thread % runs.width)),
        end(runs.first_row((thread / runs.width) + 1) * runs.width) {}

  int64_t first;
  int64_t end;
};

void reduce_max(GpuOp& op) {
  const math::Runs runs = runs_of(op);
  const float* x = op.in(0);
  float* out = op.out(runs.offsets == nullptr ? op.input(0) : Value(), runs.shape);
  for_each(op.queue, runs.count * runs.width, [=] __device__(int64_t i) {
    const Column column(runs, i);
    float most = column.first < column.end ? x[column.first] : 0;
    for (int64_t at = column.first; at < column.end; at += runs.width)
      most = math::Maximum()(most, x[at]);
    out[i] = most;
  });
}

void reduce_max_grad(GpuOp& op) {
  const math::Runs runs = runs_of(op);
  for (const int input : {1, 2}) math::expect_shape(op, input, runs.shape);
  const float* x = op.in(0);
  const float* y = op.in(1);
  const float* dy = op.in(2);
  float* dx = op.out(op.input(0));
  for_each(op.queue, runs.count * runs.width, [=] __device__(int64_t i) {
    const Column column(runs, i);
    float left = dy[i];
    for (int64_t at = column.first; at < column.end; at += runs.width) {
      const bool takes = math::is_same(x[at], y[i]);
      dx[at] = takes ? left : 0;
      left = takes ? 0 : left;
    }
  });
}

void cumsum(GpuOp& op) {
  const math::Runs runs = runs_of(op);
  const bool reverse = op.attrs().flag("reverse");
  const float* x = op.in(0);
  float* out = op.out(op.input(0));
  for_each(op.queue, runs.count * runs.width, [=] __device__(int64_t i) {
    const Column column(runs, i);
    const int64_t last = column.end - runs.width + (i % runs.width);
    float sum = 0;
    for (int64_t passed = 0; column.first + passed < column.end; passed += runs.width) {
      const int64_t at = reverse ? last - passed : column.first + passed;
      out[at] = sum += x[at];
    }
  });
}

template <typename T>
void take_along(GpuOp& op) {
  const math::Around whole = math::around_taken(op);
  if (has_any<int64_t>(op, 1, Outside{0, whole.length})) return op.on_host();
  const int64_t per_outer = whole.outer == 0 ? 1 : op.size(1) / whole.outer;
  const T* x = op.in<T>(0);
  const auto* indices = op.in<int64_t>(1);
  T* out = op.out<T>(op.input(1));
  for_each(op.queue, op.size(1), [=] __device__(int64_t i) {
    out[i] = x[(((i / per_outer * whole.length) + indices[i]) * whole.inner) + (i % whole.inner)];
  });
}

void take_along_grad(GpuOp& op) {
  const math::Around whole = math::around_taken(op);
  math::expect_like(op, 2, op.input(1), math::shape_of(op, 1));
  if (has_any<int64_t>(op, 1, Outside{0, whole.length})) return op.on_host();
  const int64_t per_outer = whole.outer == 0 ? 1 : op.size(1) / whole.outer;
  const auto* indices = op.in<int64_t>(1);
  const float* dy = op.in(2);
  float* dx = clear(op.queue, op.out(op.input(0)), op.size(0));
  for_each(op.queue, whole.outer * whole.inner, [=] __device__(int64_t i) {
    const int64_t outer = i / whole.inner;
    for (int64_t at = i % whole.inner; at < per_outer; at += whole.inner) {
      const int64_t part = (outer * per_outer) + at;
      dx[(((outer * whole.length) + indices[part]) * whole.inner) + (i % whole.inner)] += dy[part];
    }
  });
}

}  // namespace

void add_along_kernels(Kernels& kernels) {
  kernels.insert({
      {"reduce_max", reduce_max},
      {"reduce_max_grad", reduce_max_grad},
      {"cumsum", cumsum},
      {"take_along", by_dtype<take_along<float>, take_along<int64_t>>},
      {"take_along_grad", take_along_grad},
  });
}

}  // namespace cleave::cuda
