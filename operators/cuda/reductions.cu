// Sums along axes, the ops over classes, and the checks of whole values.
#include <cmath>
#include <limits>

#include "framework/ir/structural_ops.h"
#include "operators/cuda/checks.h"
#include "operators/cuda/mapping.h"
#include "operators/math/in_batch.h"
#include "operators/math/shapes.h"
#include "operators/math/softmax.h"

namespace cleave::cuda {
namespace {

using math::shape_of;

// A thread adds up at most so many terms, and the next kernel as many of those sums. So the order
// depends only on the shape.
constexpr int64_t kFanIn = 32;

// The terms of each of `sums` sums are at x[first(sum) + along(term)].
template <typename T>
void add_up(Queue& queue, const T* x, Mapping first, Mapping along, int64_t sums, int64_t terms,
            float scale, float* out) {
  const int64_t parts = std::max<int64_t>((terms + kFanIn - 1) / kFanIn, 1);
  const Array<double> partial(queue, parts == 1 ? 0 : parts * sums);
  double* partials = partial.data();
  for_each(queue, parts * sums, [=] __device__(int64_t i) {
    double sum = 0;
    for (int64_t term = i / sums; term < terms; term += parts)
      sum += x[first(i % sums) + along(term)];
    if (parts == 1) {
      out[i] = static_cast<float>(sum) * scale;
    } else {
      partials[i] = sum;
    }
  });
  if (parts == 1) return;
  add_up<double>(queue, partials, Mapping({sums}, {1}), Mapping({parts}, {sums}), sums, parts,
                 scale, out);
}

float scale_of(const GpuOp& op) { return static_cast<float>(op.attrs().get_or("scale", 1.0)); }

void reduce_sum(GpuOp& op) {
  const Value& x = op.input(0);
  const Shape kept = math::summed_shape(x, op.attrs(), true);
  Shape summed = x.data.shape();
  for (int axis = 0; axis < kept.rank(); ++axis) {
    if (kept[axis] == summed[axis]) summed[axis] = 1;
  }
  const math::Strides strides = math::broadcast_strides(x.data.shape(), x.data.shape());
  const float* in = op.in(0);
  float* out = op.out(x, math::summed_shape(x, op.attrs(), op.attrs().flag("keepdims")));
  add_up(op.queue, in, Mapping(kept, strides), Mapping(summed, strides), kept.elements(),
         summed.elements(), scale_of(op), out);
}

void reduce_sum_grad(GpuOp& op) {
  const Value& x = op.input(1);
  math::expect_like(op, 0, x, math::summed_shape(x, op.attrs(), op.attrs().flag("keepdims")));
  const Mapping sum = Mapping::broadcast(math::summed_shape(x, op.attrs(), true), x.data.shape());
  const float scale = scale_of(op);
  const float* dy = op.in(0);
  float* dx = op.out(x);
  for_each(op.queue, op.size(1), [=] __device__(int64_t i) { dx[i] = dy[sum(i)] * scale; });
}

Shape per_row(const Shape& shape) { return math::subshape(shape, 0, shape.rank() - 1); }

int64_t rows_of(const GpuOp& op) { return math::leading_rows(shape_of(op, 0)); }

// The mask may be null.
__device__ void softmax_of(const float* x, const float* mask, int64_t classes, float* y) {
  const auto counts = [=](int64_t i) { return mask == nullptr || mask[i] != 0; };
  float highest = std::numeric_limits<float>::lowest();
  for (int64_t i = 0; i < classes; ++i) {
    if (counts(i)) highest = std::max(highest, x[i]);
  }
  double total = 0;
  for (int64_t i = 0; i < classes; ++i) total += y[i] = counts(i) ? std::exp(x[i] - highest) : 0;
  if (total == 0) return;
  for (int64_t i = 0; i < classes; ++i) y[i] /= static_cast<float>(total);
}

__device__ void log_softmax_of(const float* x, int64_t classes, float* y) {
  const float highest = x[math::argmax_of(x, classes)];
  double total = 0;
  for (int64_t i = 0; i < classes; ++i) total += std::exp(x[i] - highest);
  const auto log_total = static_cast<float>(std::log(total));
  for (int64_t i = 0; i < classes; ++i) y[i] = (x[i] - highest) - log_total;
}

void softmax(GpuOp& op) {
  if (op.inputs() == 2) math::expect_like(op, 1, op.input(0), shape_of(op, 0));
  const int64_t classes = shape_of(op, 0).back();
  const float* x = op.in(0);
  const float* mask = op.inputs() == 2 ? op.in(1) : nullptr;
  float* y = op.out(op.input(0));
  for_each(op.queue, rows_of(op), [=] __device__(int64_t row) {
    const int64_t at = row * classes;
    softmax_of(x + at, mask == nullptr ? nullptr : mask + at, classes, y + at);
  });
}

void log_softmax(GpuOp& op) {
  const int64_t classes = shape_of(op, 0).back();
  const float* x = op.in(0);
  float* y = op.out(op.input(0));
  for_each(op.queue, rows_of(op), [=] __device__(int64_t row) {
    log_softmax_of(x + (row * classes), classes, y + (row * classes));
  });
}

void argmax(GpuOp& op) {
  const int64_t classes = shape_of(op, 0).back();
  const float* x = op.in(0);
  auto* out = op.out<int64_t>(op.input(0), per_row(shape_of(op, 0)));
  for_each(op.queue, rows_of(op), [=] __device__(int64_t row) {
    out[row] = math::argmax_of(x + (row * classes), classes);
  });
}

bool has_bad_class(GpuOp& op) {
  math::expect_like(op, 1, op.input(0), per_row(shape_of(op, 0)));
  return has_any<int64_t>(op, 1, Outside{0, shape_of(op, 0).back()});
}

void pick(GpuOp& op) {
  if (has_bad_class(op)) return op.on_host();
  const int64_t classes = shape_of(op, 0).back();
  const float* x = op.in(0);
  const auto* labels = op.in<int64_t>(1);
  float* out = op.out(op.input(1));
  for_each(op.queue, op.size(1),
           [=] __device__(int64_t row) { out[row] = x[(row * classes) + labels[row]]; });
}

void pick_grad(GpuOp& op) {
  math::expect_like(op, 2, op.input(1), shape_of(op, 1));
  if (has_bad_class(op)) return op.on_host();
  const int64_t classes = shape_of(op, 0).back();
  const auto* labels = op.in<int64_t>(1);
  const float* dy = op.in(2);
  float* dx = op.out(op.input(0));
  for_each(op.queue, op.size(0), [=] __device__(int64_t i) {
    dx[i] = labels[i / classes] == i % classes ? dy[i / classes] : 0;
  });
}

void in_batch_offsets(GpuOp& op) {
  const math::InBatch batch(op);
  const auto* ids = op.in<int64_t>(0);
  const float* seen = batch.has_counts ? op.in(1) : nullptr;
  const Array<math::ItemOffsets> offsets(op.queue, batch.items);
  math::ItemOffsets* items = offsets.data();
  for_each(op.queue, batch.items,
           [=] __device__(int64_t i) { items[i] = math::offsets_of(ids, batch.items, i, seen); });
  float* out = op.out({}, {batch.queries, batch.items});
  for_each(op.queue, batch.queries * batch.items, [=] __device__(int64_t i) {
    out[i] = math::offset_at(ids, items, batch.first_query + (i / batch.items), i % batch.items);
  });
}

// Also true of NaN.
struct IsHuge {
  float huge;

  __device__ bool operator()(float x) const { return !(std::abs(x) < huge); }
};

struct IsNegative {
  CLEAVE_HOST_DEVICE bool operator()(float x) const { return x < 0; }
};

void check_finite(GpuOp& op) {
  const Flag flag(op.queue);
  for (int i = 0; i < op.inputs(); ++i)
    raise_if_any<float>(op, i, IsHuge{op.huge_gradient(i)}, flag);
  // A trainer goes on to send these, so they come down within the same wait.
  if (op.options().endpoint != nullptr) op.start_downloads();
  if (flag.is_raised()) op.on_host();
}

void check_weights(GpuOp& op) {
  if (has_any<float>(op, 0, IsNegative())) op.on_host();
}

}  // namespace

void add_reduction_kernels(Kernels& kernels) {
  kernels.insert({
      {"reduce_sum", reduce_sum},
      {"reduce_sum_grad", reduce_sum_grad},
      {"softmax", softmax},
      {"log_softmax", log_softmax},
      {"argmax", argmax},
      {"pick", pick},
      {"pick_grad", pick_grad},
      {"in_batch_offsets", in_batch_offsets},
      {ops::kCheckFinite, check_finite},
      {ops::kCheckWeights, check_weights},
  });
}

}  // namespace cleave::cuda
