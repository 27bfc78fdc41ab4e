#include <algorithm>
#include <cmath>

#include "framework/base/error.h"
#include "framework/base/simd.h"
#include "framework/runtime/kernel_context.h"
#include "operators/structural/structural.h"
#include "operators/update/row_norm.h"
#include "operators/update/update.h"

namespace cleave {
namespace {

void expect_gradient(const ShapeContext& op, int input) {
  const Type& type = op.input(input);
  const bool whole = type.kind == VarKind::kDense && type.shape.is_static();
  if (type.dtype != DType::kFloat32 || (!whole && type.kind != VarKind::kSparseRows)) {
    fail("'{}' must be float32 with a known shape, or sparse rows", op.input_var(input).name);
  }
}

void run_sum_squares(KernelContext& op) {
  const std::span<int64_t> digits = op.output().data.reset<int64_t>({kDigits});
  std::ranges::fill(digits, 0);
  for (int i = 0; i < op.inputs(); ++i) {
    const Tensor& data = op.input(i).data;
    bool finite = true;
    vectorized([&finite, to = digits.data(), all = data.read<float>(), width = data.row_size()] {
      const auto add = [to](unsigned digit, uint32_t amount) { to[digit] += amount; };
      for (size_t first = 0; first < all.size(); first += width) {
        if (!add_square_of_row(all.data() + first, width, add)) finite = false;
      }
    });
    if (!finite) fail("'{}' is not finite, so it has no norm", op.input_var(i).name);
  }
}

constexpr OpDef kSumSquares{
    .name = "sum_squares",
    .min_inputs = 0,
    .max_inputs = kAnyNumber,
    .traits = kSumsRows,
    .infer =
        [](ShapeContext& op) {
          for (int i = 0; i < op.inputs(); ++i) expect_gradient(op, i);
          op.add_output(dense({kDigits}, DType::kInt64));
        },
    .kernel = run_sum_squares,
};

// (sum of squares) {clip_norm} -> the scalar, at most 1, that brings the norm down to clip_norm.
constexpr OpDef kClipFactor{
    .name = "clip_factor",
    .infer =
        [](ShapeContext& op) {
          if (op.input(0) != dense({kDigits}, DType::kInt64)) fail("expected a sum of squares");
          check_update_settings(op.attrs());
          std::ignore = op.attrs().get<double>("clip_norm");
          op.add_output(dense({}));
        },
    .kernel =
        [](KernelContext& op) {
          double total = 0;
          int power = kLowestPower;
          for (const int64_t digit : op.input(0).data.read<int64_t>()) {
            if (digit < 0) fail("a sum of squares cannot be negative");
            total += std::ldexp(static_cast<double>(digit), power);
            power += kDigitBits;
          }
          const double limit = op.attrs().get<double>("clip_norm");
          op.output().data.reset<float>({})[0] =
              static_cast<float>(limit / std::max(limit, std::sqrt(total)));
        },
};

template <typename Change>
void map_gradient(KernelContext& op, Change change) {
  const Value& input = op.input(0);
  op.output().index = input.index;
  vectorized([change, from = input.data.read<float>(),
              to = op.output().data.reset<float>(input.data.shape()).data()] {
    std::ranges::transform(from, to, change);
  });
}

// (gradient, factor) -> their product.
constexpr OpDef kShrinkGradient{
    .name = "shrink_gradient",
    .min_inputs = 2,
    .traits = kRowWise,
    .infer =
        [](ShapeContext& op) {
          expect_gradient(op, 0);
          expect_scalar(op, 1, DType::kFloat32);
          op.add_output(op.input(0));
        },
    .kernel =
        [](KernelContext& op) {
          const auto factor = op.input(1).data.item<float>();
          if (factor == 1) {
            op.output() = op.input(0);
          } else {
            map_gradient(op, [factor](float value) { return value * factor; });
          }
        },
};

// (gradient) {clip_value} -> each element brought within that distance of 0.
constexpr OpDef kClipGradient{
    .name = "clip_gradient",
    .traits = kRowWise,
    .infer =
        [](ShapeContext& op) {
          expect_gradient(op, 0);
          check_update_settings(op.attrs());
          std::ignore = op.attrs().get<double>("clip_value");
          op.add_output(op.input(0));
        },
    .kernel =
        [](KernelContext& op) {
          const auto limit = static_cast<float>(op.attrs().get<double>("clip_value"));
          map_gradient(op, [limit](float value) { return std::clamp(value, -limit, limit); });
        },
};

}  // namespace

void add_clipping_ops(OpRegistry& registry) {
  registry.add(std::array{&kSumSquares, &kClipFactor, &kShrinkGradient, &kClipGradient});
}

}  // namespace cleave
