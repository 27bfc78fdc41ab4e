// Ops that make a value from nothing, or from only the shape of their input.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "framework/base/hash.h"
#include "framework/base/simd.h"
#include "framework/ir/structural_ops.h"
#include "operators/math/families.h"
#include "operators/math/operands.h"
#include "operators/math/unary.h"

namespace cleave::math {
namespace {

void infer_constant(ShapeContext& op) {
  const Attrs& attrs = op.attrs();
  const Shape shape = known_shape(attrs.get<Ints>("shape"));
  const bool integers = attrs.has("integers");
  const int64_t count =
      integers ? std::ssize(attrs.get<Ints>("integers")) : std::ssize(attrs.get<Reals>("values"));
  if (count != shape.elements()) fail("got {} values for the shape {}", count, to_string(shape));
  for (const double value : attrs.get_or<Reals>("values", {})) {
    if (!fits_float32(value)) fail("{} is not a finite float32", value);
  }
  op.add_output(dense(shape, integers ? DType::kInt64 : DType::kFloat32));
}

// () {shape, values or integers} -> float32 or int64.
constexpr OpDef kConstant{
    .name = "constant",
    .min_inputs = 0,
    .infer = infer_constant,
    .kernel =
        [](KernelContext& op) {
          const Type& type = op.output_var().type;
          if (type.dtype == DType::kInt64) {
            std::ranges::copy(op.attrs().get<Ints>("integers"),
                              make_output<int64_t>(op, {}, type.shape));
          } else {
            std::ranges::copy(op.attrs().get<Reals>("values"), make_output(op, {}, type.shape));
          }
        },
};

void ones_like(KernelContext& op) {
  vectorized([out = make_output(op, op.input(0)), size = op.input(0).data.size()] {
    std::fill_n(out, size, 1.0F);
  });
}

constexpr OpDef kOnesLike{
    .name = "ones_like",
    .infer =
        [](ShapeContext& op) { op.add_output(with_dtype(array_input(op, 0), DType::kFloat32)); },
    .kernel = ones_like,
};

constexpr OpDef kSampleIndex{
    .name = ops::kSampleIndex,
    .traits = kMixesSamples,
    .infer =
        [](ShapeContext& op) {
          if (!array_input(op, 0).shape.has_batch()) fail("the input must have a batch axis");
          op.add_output(dense({kBatch}, DType::kInt64));
        },
    .kernel =
        [](KernelContext& op) {
          const int64_t samples = op.input(0).samples();
          auto* out = make_output<int64_t>(op, {}, {samples});
          std::iota(out, out + samples, 0);
        },
};

void dropout_mask(KernelContext& op) {
  if (!op.options().training) {
    ones_like(op);
    return;
  }
  const Dropout dropout(op.attrs().get<double>("rate"),
                        hash_bytes(op.output_var().name, op.options().random_key));
  float* out = make_output(op, op.input(0));
  const Tensor& x = op.input(0).data;
  vectorized([=, size = x.size(), first = op.options().tile_start.value_or(0) * x.row_size()] {
    for (int64_t i = 0; i < size; ++i) out[i] = dropout(first + i);
  });
}

// (x) {rate} -> 0 with that probability and otherwise 1 / (1 - rate); ones when not training.
constexpr OpDef kDropoutMask{
    .name = "dropout_mask",
    .infer =
        [](ShapeContext& op) {
          const double rate = op.attrs().get<double>("rate");
          if (std::isnan(rate) || rate < 0 || rate >= 1) {
            fail("the rate must be at least 0 and below 1, got {}", rate);
          }
          op.add_output(float_input(op, 0));
        },
    .kernel = dropout_mask,
};

constexpr std::array kSourceOps{&kConstant, &kOnesLike, &kSampleIndex, &kDropoutMask};

}  // namespace

Family source_ops() { return kSourceOps; }

}  // namespace cleave::math
