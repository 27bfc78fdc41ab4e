// Functions of two elements, with broadcasting.
#include "operators/math/binary.h"

#include <algorithm>
#include <array>

#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/ir/structural_ops.h"
#include "operators/math/broadcast.h"
#include "operators/math/families.h"
#include "operators/math/operands.h"
#include "operators/math/vector_math.h"

namespace cleave::math {
namespace {

// Gives the output its shape, and returns the way through it.
Walk prepare(KernelContext& op) {
  const Value& a = op.input(0);
  const Value& b = op.input(1);
  expect_same_lists(a, b);
  const Shape shape = broadcast(a.data.shape(), b.data.shape());
  op.output().index = (b.kind == VarKind::kRagged ? b : a).index;
  op.output().data.reset(op.output_var().type.dtype, shape);
  return {shape, broadcast_strides(a.data.shape(), shape),
          broadcast_strides(b.data.shape(), shape)};
}

// For functions that gain nothing from vector instructions.
template <typename In, typename Out, typename Function>
void apply(KernelContext& op) {
  const Function function;
  const Walk walk = prepare(op);
  const In* a = read<In>(op, 0);
  const In* b = read<In>(op, 1);
  Out* out = op.output().data.write<Out>().data();
  walk.for_each_run([&](int64_t at, int64_t in_a, int64_t in_b) {
    for (int64_t i = 0; i < walk.run_length(); ++i) {
      out[at + i] = function(a[in_a + (i * walk.step_a())], b[in_b + (i * walk.step_b())]);
    }
  });
}

template <typename Function>
void apply_vectorized(KernelContext& op) {
  const Function function;
  const Walk walk = prepare(op);
  const float* a = read(op, 0);
  const float* b = read(op, 1);
  float* out = op.output().data.write<float>().data();
  const auto each_with = [&](auto step_a, auto step_b) {
    vectorized([=, &walk, length = walk.run_length()] {
      walk.for_each_run([=](int64_t at, int64_t in_a, int64_t in_b) {
        for_each_element(length, [=](int64_t i) {
          out[at + i] = function(a[in_a + (i * step_a)], b[in_b + (i * step_b)]);
        });
      });
    });
  };
  if (walk.step_b() == 0) {
    each_with(std::true_type(), std::false_type());
  } else if (walk.step_a() == 0) {
    each_with(std::false_type(), std::true_type());
  } else {
    each_with(std::true_type(), std::true_type());
  }
}

void sigmoid_cross_entropy(KernelContext& op) {
  if (op.input_var(0).type != op.input_var(1).type)
    return apply<float, float, SigmoidCrossEntropy>(op);
  expect_like(op, 1, op.input(0), shape_of(op, 0));
  maps().sigmoid_cross_entropy(read(op, 0), read(op, 1), make_output(op, op.input(0)),
                               op.input(0).data.size());
}

bool on_floats(const KernelContext& op) { return op.input(0).data.dtype() == DType::kFloat32; }

template <typename Function>
void arithmetic(KernelContext& op) {
  if (on_floats(op)) {
    apply_vectorized<Function>(op);
  } else {
    apply<int64_t, int64_t, WrappingAround<Function>>(op);
  }
}

template <typename Function>
void comparison(KernelContext& op) {
  if (on_floats(op)) {
    apply_vectorized<Function>(op);
  } else {
    apply<int64_t, float, Function>(op);
  }
}

void infer_any(ShapeContext& op) {
  op.add_output(broadcast(array_input(op, 0), array_input(op, 1)));
}

void infer_floats(ShapeContext& op) {
  op.add_output(broadcast(float_input(op, 0), float_input(op, 1)));
}

void infer_comparison(ShapeContext& op) {
  op.add_output(with_dtype(broadcast(array_input(op, 0), array_input(op, 1)), DType::kFloat32));
}

// Hands an input a gradient that has the output's shape.
void give(GradBuilder& g, int input, std::string gradient) {
  g.add_grad(input, sum_to(g, std::move(gradient), g.type_of(g.input(input))));
}

std::string times(GradBuilder& g, std::string a, std::string b) {
  return g.emit("multiply", {std::move(a), std::move(b)});
}

std::string negated(GradBuilder& g, std::string x) {
  return g.emit("scale", {std::move(x)}, {{"factor", -1.0}});
}

void quotient_gradient(GradBuilder& g) {
  const std::string over_b = g.emit(g.op().type, {g.grad(), g.input(1)});
  give(g, 0, over_b);
  give(g, 1, negated(g, times(g, over_b, g.output())));
}

// The input that was chosen gets the gradient; in a tie, the first.
void choice_gradient(GradBuilder& g) {
  const std::string first = times(g, g.grad(), g.emit("equal", {g.input(0), g.output()}));
  give(g, 0, first);
  give(g, 1, g.emit("subtract", {g.grad(), first}));
}

constexpr OpDef binary(OpDef def) {
  def.min_inputs = 2;
  def.max_inputs = 2;
  return def;
}

constexpr OpDef kAdd = binary({
    .name = "add",
    .traits = kLinear,
    .infer = infer_any,
    .gradient =
        [](GradBuilder& g) {
          give(g, 0, g.grad());
          give(g, 1, g.grad());
        },
    .kernel = arithmetic<std::plus<>>,
});

constexpr OpDef kSubtract = binary({
    .name = "subtract",
    .traits = kLinear,
    .infer = infer_any,
    .gradient =
        [](GradBuilder& g) {
          give(g, 0, g.grad());
          give(g, 1, negated(g, g.grad()));
        },
    .kernel = arithmetic<std::minus<>>,
});

constexpr OpDef kMultiply = binary({
    .name = "multiply",
    .traits = kMultilinear,
    .infer = infer_any,
    .gradient =
        [](GradBuilder& g) {
          give(g, 0, times(g, g.grad(), g.input(1)));
          give(g, 1, times(g, g.grad(), g.input(0)));
        },
    .kernel = arithmetic<std::multiplies<>>,
});

constexpr OpDef kDivide = binary({
    .name = "divide",
    .traits = kLinearInFirst,
    .infer = infer_floats,
    .gradient = quotient_gradient,
    .kernel = apply_vectorized<std::divides<>>,
});

constexpr OpDef kNormalize = binary({
    .name = ops::kNormalize,
    .traits = kLinearInFirst,
    .infer = infer_floats,
    .gradient = quotient_gradient,
    .kernel = apply_vectorized<Normalize>,
});

// (x, condition) -> x where that is not 0, and elsewhere 0, even if x is not finite there.
constexpr OpDef kMask = binary({
    .name = "mask",
    .traits = kLinearInFirst,
    .infer = infer_floats,
    .gradient = [](GradBuilder& g) { give(g, 0, g.emit("mask", {g.grad(), g.input(1)})); },
    .kernel = apply_vectorized<Mask>,
});

constexpr OpDef kMaximum = binary({
    .name = "maximum",
    .infer = infer_floats,
    .gradient = choice_gradient,
    .kernel = apply_vectorized<Maximum>,
});

constexpr OpDef kMinimum = binary({
    .name = "minimum",
    .infer = infer_floats,
    .gradient = choice_gradient,
    .kernel = apply_vectorized<Minimum>,
});

// These give 1 or 0, as float32.
constexpr OpDef kEqual =
    binary({.name = "equal", .infer = infer_comparison, .kernel = comparison<std::equal_to<>>});
constexpr OpDef kNotEqual = binary(
    {.name = "not_equal", .infer = infer_comparison, .kernel = comparison<std::not_equal_to<>>});
constexpr OpDef kGreater =
    binary({.name = "greater", .infer = infer_comparison, .kernel = comparison<std::greater<>>});

// (logit, label) -> the log loss of each element.
constexpr OpDef kSigmoidCrossEntropy = binary({
    .name = "sigmoid_cross_entropy",
    .infer = infer_floats,
    .gradient =
        [](GradBuilder& g) {
          const std::string error =
              g.emit("subtract", {g.emit("sigmoid", {g.input(0)}), g.input(1)});
          give(g, 0, times(g, g.grad(), error));
          give(g, 1, negated(g, times(g, g.grad(), g.input(0))));
        },
    .kernel = sigmoid_cross_entropy,
});

// (ids, ids) -> an id for each ordered pair.
constexpr OpDef kCross = binary({
    .name = "cross",
    .infer =
        [](ShapeContext& op) {
          array_input(op, 0, DType::kInt64);
          infer_any(op);
        },
    .kernel = apply<int64_t, int64_t, Cross>,
});

constexpr std::array kBinaryOps{
    &kAdd,   &kSubtract, &kMultiply, &kDivide, &kNormalize,           &kMaximum, &kMinimum,
    &kEqual, &kNotEqual, &kGreater,  &kCross,  &kSigmoidCrossEntropy, &kMask};

}  // namespace

Family binary_ops() { return kBinaryOps; }

}  // namespace cleave::math
