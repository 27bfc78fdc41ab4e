// Ops in which each element of the result depends on one element of each input.
#include <functional>
#include <vector>

#include "framework/ir/structural_ops.h"
#include "operators/cuda/checks.h"
#include "operators/cuda/mapping.h"
#include "operators/math/binary.h"
#include "operators/math/operands.h"
#include "operators/math/unary.h"

namespace cleave::cuda {
namespace {

using math::shape_of;

template <typename In, typename Out, typename Function>
void map(GpuOp& op, Function function) {
  const In* x = op.in<In>(0);
  Out* y = op.out<Out>(op.input(0));
  for_each(op.queue, op.size(0), [=] __device__(int64_t i) { y[i] = function(x[i]); });
}

template <typename F>
void value(GpuOp& op) {
  const float* x = op.in(0);
  float* y = op.out(op.input(0));
  for_each(op.queue, op.size(0), [=] __device__(int64_t i) { y[i] = F::value(x[i]); });
}

template <typename F>
void gradient(GpuOp& op) {
  math::expect_like(op, 1, op.input(0), shape_of(op, 0));
  const float* x = op.in(0);
  const float* dy = op.in(1);
  float* dx = op.out(op.input(0));
  for_each(op.queue, op.size(0), [=] __device__(int64_t i) { dx[i] = F::gradient(x[i], dy[i]); });
}

template <typename... F>
void add_functions(Kernels& kernels, std::tuple<F...> /*functions*/) {
  kernels.insert({{F::kNames[0], value<F>}..., {F::kNames[1], gradient<F>}...});
}

struct Times {
  __device__ float operator()(float x) const { return x * factor; }
  float factor;
};

struct Within {
  __device__ float operator()(float x) const { return x < -limit ? -limit : std::min(x, limit); }
  float limit;
};

struct DoesNotFit {
  CLEAVE_HOST_DEVICE bool operator()(float x) const { return !math::fits_int64(x); }
};

struct IsNan {
  CLEAVE_HOST_DEVICE bool operator()(float x) const { return std::isnan(x); }
};

struct Bucket {
  __device__ int64_t operator()(float x) const { return count_at_most(boundaries, count, x); }
  const float* boundaries;
  int64_t count;
};

template <typename To>
struct Cast {
  template <typename From>
  __device__ To operator()(From x) const {
    return static_cast<To>(x);
  }
};

float real(const GpuOp& op, std::string_view name) {
  return static_cast<float>(op.attrs().get<double>(name));
}

void scale(GpuOp& op) {
  map<float, float>(op, Times{static_cast<float>(op.attrs().get_or("factor", 1.0))});
}

void shrink_gradient(GpuOp& op) {
  const auto factor = op.input(1).data.item<float>();
  factor == 1 ? math::pass_through(op) : map<float, float>(op, Times{factor});
}

void clip_gradient(GpuOp& op) { map<float, float>(op, Within{real(op, "clip_value")}); }

void to_float(GpuOp& op) { map<int64_t, float>(op, Cast<float>()); }

void to_int(GpuOp& op) {
  has_any<float>(op, 0, DoesNotFit()) ? op.on_host() : map<float, int64_t>(op, Cast<int64_t>());
}

void hash(GpuOp& op) {
  map<int64_t, int64_t>(
      op, math::HashId(op.attrs().get<int64_t>("seed"), op.attrs().get_or<int64_t>("buckets", 0)));
}

void bucketize(GpuOp& op) {
  if (has_any<float>(op, 0, IsNan())) return op.on_host();
  const auto& exact = op.attrs().get<Reals>("boundaries");
  const Array<float> boundaries(op.queue, std::vector<float>(exact.begin(), exact.end()));
  map<float, int64_t>(op, Bucket{boundaries.data(), std::ssize(exact)});
}

template <typename In, typename Out, typename Function>
void apply(GpuOp& op) {
  math::expect_same_lists(op.input(0), op.input(1));
  const Shape shape = math::broadcast(shape_of(op, 0), shape_of(op, 1));
  const Mapping in_a = Mapping::broadcast(shape_of(op, 0), shape);
  const Mapping in_b = Mapping::broadcast(shape_of(op, 1), shape);
  const In* a = op.in<In>(0);
  const In* b = op.in<In>(1);
  Out* out = op.out<Out>(op.input(op.input(1).kind == VarKind::kRagged ? 1 : 0), shape);
  for_each(op.queue, shape.elements(),
           [=] __device__(int64_t i) { out[i] = Function{}(a[in_a(i)], b[in_b(i)]); });
}

template <typename Function>
constexpr Kernel kArithmetic = by_dtype<apply<float, float, Function>,
                                        apply<int64_t, int64_t, math::WrappingAround<Function>>>;

template <typename Function>
constexpr Kernel kComparison =
    by_dtype<apply<float, float, Function>, apply<int64_t, float, Function>>;

void set_all(GpuOp& op, float* out, float value) {
  for_each(op.queue, op.output().data.size(), [=] __device__(int64_t i) { out[i] = value; });
}

void fill(GpuOp& op) { set_all(op, op.out({}, op.output_var().type.shape), real(op, "value")); }

void ones_like(GpuOp& op) { set_all(op, op.out(op.input(0)), 1); }

void sample_index(GpuOp& op) {
  const int64_t samples = op.input(0).samples();
  auto* out = op.out<int64_t>({}, {samples});
  for_each(op.queue, samples, [=] __device__(int64_t i) { out[i] = i; });
}

void dropout_mask(GpuOp& op) {
  if (!op.options().training) return ones_like(op);
  const math::Dropout dropout(op.attrs().get<double>("rate"),
                              hash_bytes(op.output_var().name, op.options().random_key));
  float* out = op.out(op.input(0));
  for_each(op.queue, op.size(0), [=] __device__(int64_t i) { out[i] = dropout(i); });
}

}  // namespace

void add_element_kernels(Kernels& kernels) {
  add_functions(kernels, math::Functions());
  kernels.insert({
      {"scale", scale},
      {"shrink_gradient", shrink_gradient},
      {"clip_gradient", clip_gradient},
      {"to_float", to_float},
      {"to_int", to_int},
      {"hash", hash},
      {"bucketize", bucketize},
      {"add", kArithmetic<std::plus<>>},
      {"subtract", kArithmetic<std::minus<>>},
      {"multiply", kArithmetic<std::multiplies<>>},
      {"divide", apply<float, float, std::divides<>>},
      {ops::kNormalize, apply<float, float, math::Normalize>},
      {"mask", apply<float, float, math::Mask>},
      {"maximum", apply<float, float, math::Maximum>},
      {"minimum", apply<float, float, math::Minimum>},
      {"equal", kComparison<std::equal_to<>>},
      {"not_equal", kComparison<std::not_equal_to<>>},
      {"greater", kComparison<std::greater<>>},
      {"sigmoid_cross_entropy", apply<float, float, math::SigmoidCrossEntropy>},
      {"cross", apply<int64_t, int64_t, math::Cross>},
      {ops::kFill, fill},
      {"ones_like", ones_like},
      {"sample_index", sample_index},
      {"dropout_mask", dropout_mask},
  });
}

}  // namespace cleave::cuda
