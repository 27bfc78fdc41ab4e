// Functions of one element. The gradient of `f` is the op `f_grad`, of the value that the slope is
// computed from and the output's gradient.
#include "operators/math/unary.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "framework/base/magnitude.h"
#include "framework/base/simd.h"
#include "framework/ir/structural_ops.h"
#include "operators/math/families.h"
#include "operators/math/operands.h"
#include "operators/math/vector_math.h"

namespace cleave::math {
namespace {

void infer_float(ShapeContext& op) { op.add_output(float_input(op, 0)); }

template <typename F>
constexpr OpDef kFunction{
    .name = F::kNames[0],
    .infer = infer_float,
    .gradient =
        [](GradBuilder& g) {
          g.add_grad(0, g.emit(F::kNames[1], {F::kFromOutput ? g.output() : g.input(0), g.grad()}));
        },
    .kernel =
        [](KernelContext& op) {
          const auto x = op.input(0).data.read<float>();
          maps().of<F>().value(x.data(), x.data(), make_output(op, op.input(0)), std::ssize(x));
        },
};

template <typename F>
constexpr OpDef kGradient{
    .name = F::kNames[1],
    .min_inputs = 2,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 1, op.input(0));
          infer_float(op);
        },
    .kernel =
        [](KernelContext& op) {
          expect_like(op, 1, op.input(0), shape_of(op, 0));
          const auto x = op.input(0).data.read<float>();
          maps().of<F>().gradient(x.data(), read(op, 1), make_output(op, op.input(0)),
                                  std::ssize(x));
        },
};

constexpr OpDef kScale{
    .name = "scale",
    .traits = kLinear,
    .infer =
        [](ShapeContext& op) {
          finite_attr(op, "factor", 1);
          infer_float(op);
        },
    .gradient = [](GradBuilder& g) { g.add_grad(0, g.emit("scale", {g.grad()}, g.attrs())); },
    .kernel =
        [](KernelContext& op) {
          const auto factor = static_cast<float>(op.attrs().get_or("factor", 1.0));
          const auto x = op.input(0).data.read<float>();
          float* y = make_output(op, op.input(0));
          vectorized([=] {
            for (size_t i = 0; i < x.size(); ++i) y[i] = x[i] * factor;
          });
        },
};

constexpr OpDef kStopGradient{
    .name = "stop_gradient",
    .traits = kLinear,
    .infer = [](ShapeContext& op) { op.add_output(array_input(op, 0)); },
    .kernel = pass_through,
};

constexpr OpDef kScaleGradient{
    .name = ops::kScaleGradient,
    .min_inputs = 2,
    .traits = kLinearInFirst,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 1, dense({}));
          infer_float(op);
        },
    .gradient = [](GradBuilder& g) { g.add_grad(0, g.emit("multiply", {g.grad(), g.input(1)})); },
    .kernel = pass_through,
};

constexpr OpDef kIfTraining{
    .name = ops::kIfTraining,
    .min_inputs = 2,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 1, op.input(0));
          op.add_output(array_input(op, 0));
        },
    .gradient = [](GradBuilder& g) { g.add_grad(0, g.grad()); },
    .kernel = [](KernelContext& op) { op.output() = op.input(op.options().training ? 0 : 1); },
};

template <typename From, typename To, typename Function>
void convert(KernelContext& op, Function function) {
  vectorized(
      [function, from = op.input(0).data.read<From>(), to = make_output<To>(op, op.input(0))] {
        std::ranges::transform(from, to, function);
      });
}

constexpr OpDef kToFloat{
    .name = "to_float",
    .infer =
        [](ShapeContext& op) {
          op.add_output(with_dtype(array_input(op, 0, DType::kInt64), DType::kFloat32));
        },
    .kernel =
        [](KernelContext& op) {
          convert<int64_t, float>(op, [](int64_t x) { return static_cast<float>(x); });
        },
};

// Rounds towards zero.
constexpr OpDef kToInt{
    .name = "to_int",
    .infer = [](ShapeContext& op) { op.add_output(with_dtype(float_input(op, 0), DType::kInt64)); },
    .kernel =
        [](KernelContext& op) {
          const auto all = op.input(0).data.read<float>();
          if (!fits_int64(largest_magnitude(all))) {
            fail("{} does not fit an int64", *std::ranges::find_if_not(all, fits_int64));
          }
          convert<float, int64_t>(op, [](float x) { return static_cast<int64_t>(x); });
        },
};

// (ids) {seed, buckets?} -> ids spread over all 64 bits, or over 0 to buckets - 1.
constexpr OpDef kHash{
    .name = "hash",
    .infer =
        [](ShapeContext& op) {
          std::ignore = op.attrs().get<int64_t>("seed");
          if (op.attrs().get_or<int64_t>("buckets", 1) < 1) fail("buckets must be at least 1");
          op.add_output(array_input(op, 0, DType::kInt64));
        },
    .kernel =
        [](KernelContext& op) {
          convert<int64_t, int64_t>(op, HashId(op.attrs().get<int64_t>("seed"),
                                               op.attrs().get_or<int64_t>("buckets", 0)));
        },
};

void bucketize(KernelContext& op) {
  const auto all = op.input(0).data.read<float>();
  if (std::isnan(largest_magnitude(all))) fail("NaN belongs to no bucket");
  // Compared as float32, so that a fed 0.7 is not below the boundary 0.7.
  const auto& given = op.attrs().get<Reals>("boundaries");
  Tensor room;
  const std::span<float> boundaries = room.reset<float>({std::ssize(given)});
  std::ranges::copy(given, boundaries.begin());
  // A binary search with no branch to mispredict.
  convert<float, int64_t>(op, [boundaries](float x) {
    int64_t below = 0;
    for (int64_t left = std::ssize(boundaries); left > 1; left -= left / 2) {
      below += (left / 2) * static_cast<int64_t>(boundaries[below + (left / 2) - 1] <= x);
    }
    return below + static_cast<int64_t>(boundaries[below] <= x);
  });
}

// (x) {boundaries} -> how many of the boundaries are at most x.
constexpr OpDef kBucketize{
    .name = "bucketize",
    .infer =
        [](ShapeContext& op) {
          const auto& boundaries = op.attrs().get<Reals>("boundaries");
          if (boundaries.empty()) fail("there must be at least one boundary");
          double previous = -std::numeric_limits<double>::infinity();
          for (const double boundary : boundaries) {
            if (!fits_float32(boundary) || boundary <= previous) {
              fail("the boundaries must be finite and rise, but {} follows {}", boundary, previous);
            }
            previous = boundary;
          }
          op.add_output(with_dtype(float_input(op, 0), DType::kInt64));
        },
    .kernel = bucketize,
};

template <typename... F>
constexpr auto ops_with(std::tuple<F...> /*functions*/) {
  return std::array{&kFunction<F>..., &kGradient<F>..., &kScale, &kStopGradient, &kScaleGradient,
                    &kToFloat,        &kToInt,          &kHash,  &kBucketize,    &kIfTraining};
}

constexpr std::array kUnaryOps = ops_with(Functions());

}  // namespace

const Maps& maps() {
  return cpu_isa() == Isa::kAvx512 ? kAvx512Maps
         : cpu_isa() == Isa::kAvx2 ? kAvx2Maps
                                   : kBaselineMaps;
}

Family unary_ops() { return kUnaryOps; }

}  // namespace cleave::math
