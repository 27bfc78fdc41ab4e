#include <algorithm>
#include <cmath>
#include <limits>

#include "framework/base/error.h"
#include "framework/base/magnitude.h"
#include "framework/ir/grad_builder.h"
#include "framework/ir/structural_ops.h"
#include "framework/runtime/kernel_context.h"
#include "operators/structural/structural.h"

namespace cleave {
namespace {

void expect_no_table(const ShapeContext& op) {
  for (int i = 0; i < op.inputs(); ++i) {
    if (op.input_var(i).is_table()) fail("a table can only be read with lookup");
  }
}

constexpr OpDef kFill{
    .name = ops::kFill,
    .min_inputs = 0,
    .infer =
        [](ShapeContext& op) {
          const Shape shape(op.attrs().get<Ints>("shape"));
          const double value = op.attrs().get<double>("value");
          if (!shape.is_static()) fail("the shape must be known, got {}", to_string(shape));
          if (std::isfinite(value) && !fits_float32(value))
            fail("{} is too large for float32", value);
          op.add_output(dense(shape));
        },
    .kernel =
        [](KernelContext& op) {
          std::ranges::fill(op.output().data.reset<float>(op.output_var().type.shape),
                            static_cast<float>(op.attrs().get<double>("value")));
        },
};

constexpr OpDef kIdentity{
    .name = ops::kIdentity,
    .traits = kLinear | kRowWise,
    .infer =
        [](ShapeContext& op) {
          expect_no_table(op);
          op.add_output(op.input(0));
        },
    .gradient = [](GradBuilder& g) { g.add_grad(0, g.grad()); },
    .kernel = [](KernelContext& op) { op.output() = op.input(0); },
};

constexpr OpDef kCount{
    .name = ops::kCount,
    .traits = kSumsBatch,
    .infer =
        [](ShapeContext& op) {
          if (!op.input(0).shape.has_batch()) fail("the input has no batch axis");
          op.add_output(dense({}));
        },
    .kernel =
        [](KernelContext& op) {
          op.output().data.reset<float>({})[0] = static_cast<float>(op.input(0).samples());
        },
};

constexpr OpDef kCheckFinite{
    .name = ops::kCheckFinite,
    .min_inputs = 0,
    .max_inputs = kAnyNumber,
    .traits = kHasEffect,
    .infer =
        [](ShapeContext& op) {
          expect_no_table(op);
          for (int i = 0; i < op.inputs(); ++i) {
            if (op.input(i).dtype != DType::kFloat32) fail("the inputs must be float32");
          }
        },
    .kernel =
        [](KernelContext& op) {
          for (int i = 0; i < op.inputs(); ++i) {
            const float largest = largest_magnitude(op.input(i).data.read<float>());
            if (UpdateWatch* watch = op.options().updates)
              watch->huge |= largest >= op.huge_gradient(i);
            if (std::isfinite(largest)) continue;
            throw NotFinite(fmt::format("'{}' is not finite: it holds {}", op.input_var(i).name,
                                        std::isnan(largest) ? "a NaN" : "an infinity"));
          }
        },
};

constexpr OpDef kCheckWeights{
    .name = ops::kCheckWeights,
    .traits = kHasEffect,
    .infer = kCheckFinite.infer,
    .kernel =
        [](KernelContext& op) {
          for (const float weight : op.input(0).data.read<float>()) {
            if (weight < 0) {
              fail(
                  "'{}' holds {}, but the weights of a mean in a loss cannot be negative; "
                  "sum(x * weights) / sum(weights) takes any",
                  op.input_var(0).name, weight);
            }
          }
        },
};

constexpr OpDef kSkipIfZero{
    .name = ops::kSkipIfZero,
    .traits = kHasEffect,
    .infer = [](ShapeContext& op) { expect_scalar(op, 0, DType::kFloat32); },
    .kernel =
        [](KernelContext& op) {
          if (op.input(0).data.item<float>() == 0) op.stop();
        },
};

constexpr OpDef kIncrement{
    .name = ops::kIncrement,
    .infer =
        [](ShapeContext& op) {
          expect_scalar(op, 0, DType::kInt64);
          op.add_output_in_place(0);
        },
    .kernel =
        [](KernelContext& op) {
          int64_t& counter = op.output().data.write<int64_t>()[0];
          if (counter == std::numeric_limits<int64_t>::max()) fail("the counter is full");
          ++counter;
        },
};

// The executor acts on it.
constexpr OpDef kTiles{
    .name = ops::kTiles,
    .min_inputs = 0,
    .traits = kHasEffect,
    .infer =
        [](ShapeContext& op) {
          const int64_t least = op.attrs().get<int64_t>("least");
          if (op.attrs().get<int64_t>("ops") < 1) fail("ops must be at least 1");
          if (least < 1 || least > op.attrs().get<int64_t>("most")) {
            fail("least must be from 1 to most");
          }
        },
    .kernel = [](KernelContext& /*op*/) {},
};

}  // namespace

void expect_scalar(const ShapeContext& op, int input, DType dtype) {
  if (!is_one_number(op.input(input), dtype)) {
    fail("'{}' must be one {} number", op.input_var(input).name, to_string(dtype));
  }
}

void add_step_ops(OpRegistry& registry) {
  registry.add(std::array{&kFill, &kIdentity, &kCount, &kCheckFinite, &kCheckWeights, &kSkipIfZero,
                          &kIncrement, &kTiles});
}

}  // namespace cleave
