// Functions of one element. The gradient of `f` is the op `f_grad`, of the value that the slope is
// computed from and the output's gradient.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "framework/base/hash.h"
#include "framework/base/simd.h"
#include "framework/ir/structural_ops.h"
#include "operators/math/families.h"
#include "operators/math/operands.h"

namespace cleave::math {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// A function has the names of its two ops, value(x), and gradient(x or the value, dy).
struct FromInput {
  static constexpr bool kFromOutput = false;
  static constexpr bool kVectorizes = false;
};
struct FromOutput : FromInput {
  static constexpr bool kFromOutput = true;
};

struct Relu : FromOutput {
  static constexpr std::array kNames{"relu", "relu_grad"};
  static constexpr bool kVectorizes = true;
  static float value(float x) { return x < 0 ? 0 : x; }  // keeps a NaN
  static float gradient(float y, float dy) { return y > 0 ? dy : 0; }
};

struct Square : FromInput {
  static constexpr std::array kNames{"square", "square_grad"};
  static constexpr bool kVectorizes = true;
  static float value(float x) { return x * x; }
  static float gradient(float x, float dy) { return 2 * x * dy; }
};

struct Sigmoid : FromOutput {
  static constexpr std::array kNames{"sigmoid", "sigmoid_grad"};
  static float value(float x) { return sigmoid(x); }
  static float gradient(float y, float dy) { return dy * y * (1 - y); }
};

struct Tanh : FromOutput {
  static constexpr std::array kNames{"tanh", "tanh_grad"};
  static float value(float x) { return std::tanh(x); }
  static float gradient(float y, float dy) { return dy * (1 - (y * y)); }
};

struct Softplus : FromInput {
  static constexpr std::array kNames{"softplus", "softplus_grad"};
  static float value(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }
  static float gradient(float x, float dy) { return dy * sigmoid(x); }
};

struct Gelu : FromInput {
  static constexpr std::array kNames{"gelu", "gelu_grad"};
  static constexpr float kRootOfHalf = std::numbers::sqrt2_v<float> / 2;
  static float normal_cdf(float x) { return std::erfc(-x * kRootOfHalf) / 2; }
  static float value(float x) { return x * normal_cdf(x); }
  static float gradient(float x, float dy) {
    const float density = std::exp(-x * x / 2) * kRootOfHalf * std::numbers::inv_sqrtpi_v<float>;
    return dy * (normal_cdf(x) + (x * density));
  }
};

struct Exp : FromOutput {
  static constexpr std::array kNames{"exp", "exp_grad"};
  static float value(float x) { return std::exp(x); }
  static float gradient(float y, float dy) { return dy * y; }
};

struct Log : FromInput {
  static constexpr std::array kNames{"log", "log_grad"};
  static float value(float x) { return std::log(x); }
  static float gradient(float x, float dy) { return dy / x; }
};

struct Log1p : FromInput {
  static constexpr std::array kNames{"log1p", "log1p_grad"};
  static float value(float x) { return std::log1p(x); }
  static float gradient(float x, float dy) { return dy / (1 + x); }
};

struct Sqrt : FromOutput {
  static constexpr std::array kNames{"sqrt", "sqrt_grad"};
  static float value(float x) { return std::sqrt(x); }
  static float gradient(float y, float dy) { return dy / (2 * y); }
};

struct Abs : FromInput {
  static constexpr std::array kNames{"abs", "abs_grad"};
  static float value(float x) { return std::abs(x); }
  static float gradient(float x, float dy) { return x == 0 ? 0 : dy * std::copysign(1.0F, x); }
};

template <typename F, typename Loop>
void run(Loop loop) {
  if constexpr (F::kVectorizes) {
    vectorized(loop);
  } else {
    loop();
  }
}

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
          float* y = make_output(op, op.input(0));
          run<F>([=] {
            for (size_t i = 0; i < x.size(); ++i) y[i] = F::value(x[i]);
          });
        },
};

template <typename F>
constexpr OpDef kGradient{
    .name = F::kNames[1],
    .min_inputs = 2,
    .max_inputs = 2,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 1, op.input(0));
          infer_float(op);
        },
    .kernel =
        [](KernelContext& op) {
          expect_like(op, 1, op.input(0), shape_of(op, 0));
          const auto x = op.input(0).data.read<float>();
          const float* dy = read(op, 1);
          float* dx = make_output(op, op.input(0));
          run<F>([=] {
            for (size_t i = 0; i < x.size(); ++i) dx[i] = F::gradient(x[i], dy[i]);
          });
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
    .max_inputs = 2,
    .traits = kLinearInFirst,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 1, dense({}));
          infer_float(op);
        },
    .gradient = [](GradBuilder& g) { g.add_grad(0, g.emit("multiply", {g.grad(), g.input(1)})); },
    .kernel = pass_through,
};

template <typename From, typename To, typename Function>
void convert(KernelContext& op, Function function) {
  std::ranges::transform(op.input(0).data.read<From>(), make_output<To>(op, op.input(0)), function);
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
          convert<float, int64_t>(op, [](float x) {
            if (std::isnan(x) || std::abs(x) >= 0x1p63F) fail("{} does not fit an int64", x);
            return static_cast<int64_t>(x);
          });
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
          const uint64_t key = mix_bits(op.attrs().get<int64_t>("seed"));
          const uint64_t buckets = op.attrs().get_or<int64_t>("buckets", 0);
          convert<int64_t, int64_t>(op, [=](uint64_t id) {
            const uint64_t bits = mix_bits(id + key);
            return static_cast<int64_t>(buckets == 0 ? bits : bits % buckets);
          });
        },
};

// (x) {boundaries} -> how many of the boundaries are at most x.
constexpr OpDef kBucketize{
    .name = "bucketize",
    .infer =
        [](ShapeContext& op) {
          const auto& boundaries = op.attrs().get<Reals>("boundaries");
          if (boundaries.empty()) fail("there must be at least one boundary");
          double previous = -std::numeric_limits<double>::infinity();
          for (const double boundary : boundaries) {
            if (std::isnan(boundary) || boundary <= previous ||
                std::abs(boundary) > std::numeric_limits<float>::max()) {
              fail("the boundaries must be finite and rise, but {} follows {}", boundary, previous);
            }
            previous = boundary;
          }
          op.add_output(with_dtype(float_input(op, 0), DType::kInt64));
        },
    .kernel =
        [](KernelContext& op) {
          const auto& boundaries = op.attrs().get<Reals>("boundaries");
          // Compared as float32, so that a fed 0.7 is not below the boundary 0.7.
          const auto rounded = [](double boundary) { return static_cast<float>(boundary); };
          convert<float, int64_t>(op, [&](float x) {
            if (std::isnan(x)) fail("NaN belongs to no bucket");
            return std::ranges::upper_bound(boundaries, x, {}, rounded) - boundaries.begin();
          });
        },
};

template <typename... F>
constexpr std::array kOpsWith{&kFunction<F>..., &kGradient<F>..., &kScale,
                              &kStopGradient,   &kScaleGradient,  &kToFloat,
                              &kToInt,          &kHash,           &kBucketize};

}  // namespace

Family unary_ops() {
  return kOpsWith<Relu, Square, Sigmoid, Tanh, Softplus, Gelu, Exp, Log, Log1p, Sqrt, Abs>;
}

}  // namespace cleave::math
