// A local run's updates of dense parameters. A table's rows are updated where they live.
#include <optional>

#include "operators/cuda/gpu_op.h"
#include "operators/cuda/launch.h"
#include "operators/cuda/segments.h"
#include "operators/update/rules.h"

namespace cleave::cuda {
namespace {

constexpr int kGradient = 1;

float* own(GpuOp& op, int output) {
  return reinterpret_cast<float*>(op.queue.own(op.output(output).data));
}

// The gradient has `rows` rows, for those ids or, with none, for the whole parameter.
template <typename R>
void update_rows(GpuOp& op, const R& rule, const float* gradient, const int64_t* ids,
                 int64_t rows) {
  const int64_t width = op.input_var(0).type.shape.row_size();
  const int64_t piece = R::kLayout.slot_per_row ? width : 1;  // what one thread updates
  float* w = own(op, 0);
  float* first = R::kLayout.slots > 0 ? own(op, 1) : w;
  float* second = R::kLayout.slots > 1 ? own(op, 2) : w;
  for_each(op.queue, rows * width / piece, [=] __device__(int64_t i) {
    const int64_t from = i * piece;
    const int64_t to = ids == nullptr ? from : (ids[from / width] * width) + (from % width);
    rules::update_row(rule, gradient + from, w + to, first + (to / piece), second + (to / piece),
                      piece);
  });
}

template <typename R>
void optimize(GpuOp& op) {
  if (op.input_var(0).is_table()) return op.on_host();
  const rules::Settings settings = rules::settings_of(op, R::kLayout);
  UpdatedRows().check(op);
  const R rule(settings);
  const Shape& shape = op.input_var(0).type.shape;
  const int64_t listed = op.input(kGradient).data.rows();
  if (op.input(kGradient).kind != VarKind::kSparseRows) {
    update_rows(op, rule, op.in(kGradient), nullptr, listed);
  } else if (rules::changes_listed_rows_only<R>(settings)) {
    update_rows(op, rule, op.in(kGradient), op.index(kGradient), listed);
  } else {
    const Array<float> whole(op.queue, shape.elements());
    sum_by_position(op.queue, whole.data(), shape[0], shape.row_size(), op.index(kGradient), listed,
                    op.in(kGradient));
    update_rows(op, rule, whole.data(), nullptr, shape[0]);
  }
  if (R::kLayout.counts_steps) op.output(op.outputs() - 1).data.write<int64_t>()[0] = settings.step;
}

template <typename... R>
void add_optimizers(Kernels& kernels, std::type_identity<std::tuple<R...>> /*rules*/) {
  kernels.insert({{R::kName, optimize<R>}...});
}

// Whole numbers add up alike in any order.
struct AddToDigit {
  __device__ void operator()(unsigned digit, uint32_t amount) const {
    atomicAdd(digits + digit, static_cast<unsigned long long>(amount));
  }
  unsigned long long* digits;
};

void sum_squares(GpuOp& op) {
  int64_t* digits = clear(op.queue, op.out<int64_t>({}, {kDigits}), kDigits);
  const AddToDigit add{reinterpret_cast<unsigned long long*>(digits)};
  const Flag flag(op.queue);
  int* not_finite = flag.address();
  for (int i = 0; i < op.inputs(); ++i) {
    const float* x = op.in(i);
    const int64_t width = op.input(i).data.row_size();
    for_each(op.queue, op.input(i).data.rows(), [=] __device__(int64_t row) {
      if (!add_square_of_row(x + (row * width), width, add)) Flag::raise(not_finite);
    });
  }
  op.queue.start_download(op.output().data);  // for clip_factor, within the same wait
  if (flag.is_raised()) op.on_host();
}

}  // namespace

void add_update_kernels(Kernels& kernels) {
  add_optimizers(kernels, std::type_identity<rules::All>());
  kernels.emplace("sum_squares", sum_squares);
}

}  // namespace cleave::cuda
