// Ops that read rows by id or position, or add them up. A table stays in host memory, and only a
// batch's distinct ids and their rows cross the bus.
#include "framework/base/rows.h"
#include "framework/ir/structural_ops.h"
#include "framework/runtime/variables.h"
#include "operators/cuda/checks.h"
#include "operators/cuda/segments.h"
#include "operators/math/embedding.h"
#include "operators/math/joined_parts.h"
#include "operators/math/metric.h"

namespace cleave::cuda {
namespace {

using math::appended;
using math::shape_of;

// Runs of `run` floats, which start `step` apart.
struct Runs {
  __device__ float& operator[](int64_t i) const { return data[(i / run * step) + (i % run)]; }

  float* data;
  int64_t run;
  int64_t step;
};

void expand(const Queue& queue, Runs out, const float* rows, int64_t width,
            const int64_t* positions, int64_t count) {
  for_each(queue, count * width, [=] __device__(int64_t i) {
    const int64_t position = positions[i / width];
    out[i] = position < 0 ? 0 : rows[(position * width) + (i % width)];
  });
}

// The output has a row for each id or position of input 1.
void expand(GpuOp& op, const float* rows, int64_t width, const int64_t* positions) {
  float* out = op.out(op.input(1), appended(shape_of(op, 1), width));
  expand(op.queue, {out, width, width}, rows, width, positions, op.size(1));
}

// Of the input after these rows.
bool has_bad_position(GpuOp& op, int rows) {
  const int64_t count = shape_of(op, rows)[0];
  return !Queue::are_positions_within(op.input(rows + 1).data, count) &&
         has_any<int64_t>(op, rows + 1, Outside{-1, count});
}

void gather(GpuOp& op) {
  if (has_bad_position(op, 0)) return op.on_host();
  expand(op, op.in(0), shape_of(op, 0)[1], op.in<int64_t>(1));
}

void gather_grad(GpuOp& op) {
  const Shape shape = shape_of(op, 0);
  math::expect_like(op, 2, op.input(1), appended(shape_of(op, 1), shape[1]));
  if (has_bad_position(op, 0)) return op.on_host();
  sum_by_position(op.queue, op.out({}, shape), shape[0], shape[1], op.in<int64_t>(1), op.size(1),
                  op.in(2));
}

void gather_concat(GpuOp& op) {
  const int64_t samples = op.input(op.inputs() - 1).samples();
  const int64_t total = op.output_var().type.shape[1];
  float* out = op.out({}, {samples, total});
  for (int i = 0; i < op.inputs(); ++i) {
    const int rows = i;
    if (math::is_gather(op.attrs(), i)) ++i;
    math::expect_shape(op, i, shape_of(op, i).with_rows(samples));
    if (samples == 0) continue;
    const int64_t width = i == rows ? 1 : shape_of(op, rows)[1];
    const Runs part{out, shape_of(op, i).row_size() * width, total};
    out += part.run;
    const float* from = op.in(rows);
    if (i == rows) {
      for_each(op.queue, op.size(i), [=] __device__(int64_t at) { part[at] = from[at]; });
      continue;
    }
    if (has_bad_position(op, rows)) return op.on_host();
    expand(op.queue, part, from, width, op.in<int64_t>(i), op.size(i));
  }
}

// The ids of a lookup, or of its gradient.
Numbered number_looked_up(GpuOp& op) {
  const Var& var = op.input_var(0);
  Numbered numbered = number_ids(op.queue, op.in<int64_t>(1), op.size(1), var.padding_id());
  check_ids(numbered.distinct.read<int64_t>(), var.name, var.type.shape[0], {});
  return numbered;
}

void lookup(GpuOp& op) {
  const Shape& shape = op.input_var(0).type.shape;
  if (!op.input_var(0).is_table()) {
    if (has_any<int64_t>(op, 1, Outside{0, shape[0]})) return op.on_host();
    return expand(op, op.in(0), shape[1], op.in<int64_t>(1));
  }
  Numbered numbered = number_looked_up(op);
  Tensor rows;
  math::read_table(op, numbered.distinct.read<int64_t>(),
                   rows.reset<float>({numbered.distinct.size(), shape[1]}).data());
  expand(op, place<float>(op.queue, rows), shape[1], place<int64_t>(op.queue, numbered.positions));
}

// The output is sparse: for each distinct id, the sum of its rows.
void sum_by_id(GpuOp& op, Numbered numbered, const float* rows) {
  const Shape shape = op.output_var().type.shape.with_rows(numbered.distinct.size());
  sum_by_position(op.queue, op.out({}, shape), shape[0], shape.row_size(),
                  place<int64_t>(op.queue, numbered.positions), numbered.positions.size(), rows);
  op.output().index = numbered.distinct;
}

void lookup_grad(GpuOp& op) {
  math::expect_like(op, 2, op.input(1), appended(shape_of(op, 1), op.input_var(0).type.shape[1]));
  sum_by_id(op, number_looked_up(op), op.in(2));
}

// One part of every input, end to end.
template <typename T>
Tensor join(GpuOp& op, Tensor Value::* part) {
  if (op.inputs() == 1) return op.input(0).*part;
  int64_t total = 0;
  for (int i = 0; i < op.inputs(); ++i) total += (op.input(i).*part).size();
  Tensor joined = op.queue.make(dtype_of<T>(), {total});
  T* next = place<T>(op.queue, joined);
  for (int i = 0; i < op.inputs(); ++i) {
    Tensor& each = op.movable_input(i).*part;
    op.queue.copy(next, op.queue.place(each), each.size() * sizeof(T));
    next += each.size();
  }
  return joined;
}

void deduplicate(GpuOp& op) {
  const Attrs& attrs = op.attrs();
  std::optional<int64_t> padding;
  if (attrs.has("padding_id")) padding = attrs.get<int64_t>("padding_id");
  Tensor ids = join<int64_t>(op, &Value::data);
  const Numbered numbered =
      number_ids(op.queue, place<int64_t>(op.queue, ids), ids.size(), padding);
  check_ids(numbered.distinct.read<int64_t>(), attrs.get<std::string>("table"),
            attrs.get_or<int64_t>("num_rows", kDynamic), {});
  op.output().data = numbered.distinct;
  int64_t first = 0;
  for (int i = 0; i < op.inputs(); first += op.size(i++)) {
    op.output(i + 1).index = op.input(i).index;
    op.output(i + 1).data =
        numbered.positions.slice_rows(first, op.size(i)).reshaped(shape_of(op, i));
  }
}

void add_to(const Queue& queue, float* out, const float* sum, const float* term, int64_t size) {
  for_each(queue, size, [=] __device__(int64_t i) { out[i] = sum[i] + term[i]; });
}

void sum(GpuOp& op) {
  const Type& type = op.output_var().type;
  if (op.inputs() == 1 || type.dtype == DType::kInt64) return op.on_host();
  if (type.kind == VarKind::kSparseRows) {
    Tensor ids = join<int64_t>(op, &Value::index);
    Tensor rows = join<float>(op, &Value::data);
    return sum_by_id(op, number_ids(op.queue, place<int64_t>(op.queue, ids), ids.size(), {}),
                     place<float>(op.queue, rows));
  }
  const auto is_sparse = [&](int i) { return op.input(i).kind == VarKind::kSparseRows; };
  int whole = 0;
  while (is_sparse(whole)) ++whole;
  const Shape shape = shape_of(op, whole);
  float* out = op.out(op.input(whole));
  const float* so_far = nullptr;
  std::vector<Array<float>> written_out;
  for (int i = 0; i < op.inputs(); ++i) {
    const float* term = op.in(i);
    if (is_sparse(i)) {
      float* rows = written_out.emplace_back(op.queue, shape.elements()).data();
      sum_by_position(op.queue, rows, shape[0], shape.row_size(), op.index(i), shape_of(op, i)[0],
                      term);
      term = rows;
    } else {
      math::expect_like(op, i, op.input(whole), shape);
    }
    if (i > 0) add_to(op.queue, out, so_far, term, shape.elements());
    so_far = i == 0 ? term : out;
  }
}

struct IsBadLabel {
  CLEAVE_HOST_DEVICE bool operator()(float label) const { return math::is_bad_label(label); }
};

void auc_histogram(GpuOp& op) {
  for (int i = 1; i < op.inputs(); ++i) math::expect_like(op, i, op.input(0), shape_of(op, 0));
  constexpr int64_t kMostTies = 1 << 16;  // whose weights add up well enough in float32
  if (op.size(0) > kMostTies || has_any<float>(op, 1, IsBadLabel())) return op.on_host();
  const float* scores = op.in(0);
  const float* labels = op.in(1);
  const float* weights = op.inputs() == 3 ? op.in(2) : nullptr;
  const Array<int64_t> all_bins(op.queue, op.size(0));
  const Array<float> all_counts(op.queue, 2 * op.size(0));
  int64_t* bins = all_bins.data();
  float* counts = clear(op.queue, all_counts.data(), 2 * op.size(0));
  for_each(op.queue, op.size(0), [=] __device__(int64_t i) {
    bins[i] = math::bin_of(scores[i]);
    math::count_sample(scores[i], labels[i], weights == nullptr ? 1 : weights[i], counts + (2 * i));
  });
  sum_by_id(op, number_ids(op.queue, bins, op.size(0), {}), counts);
}

}  // namespace

void add_row_kernels(Kernels& kernels) {
  kernels.insert({
      {ops::kGather, gather},
      {"gather_grad", gather_grad},
      {"gather_concat", gather_concat},
      {ops::kLookup, lookup},
      {"lookup_grad", lookup_grad},
      {ops::kDeduplicate, deduplicate},
      {ops::kSum, sum},
      {ops::kAucHistogram, auc_histogram},
  });
}

}  // namespace cleave::cuda
