// The ops that `fuse` makes of several others.
#include <array>

#include "operators/math/embedding.h"
#include "operators/math/families.h"
#include "operators/math/joined_parts.h"
#include "operators/math/product.h"

namespace cleave::math {
namespace {

// (x, w, bias) {transpose_b?, relu?} -> x w + bias, through a ReLU if asked.
constexpr OpDef kLinearLayer{
    .name = "linear",
    .min_inputs = 3,
    .infer =
        [](ShapeContext& op) {
          const Type type = matmul_type(op);
          expect_type(op, 2, dense({type.shape.back()}));
          std::ignore = op.attrs().flag("relu");
          op.add_output(type);
        },
    .kernel =
        [](KernelContext& op) {
          matmul(op, {.bias = read(op, 2), .relu = op.attrs().flag("relu")});
        },
    .multiplications = multiplications_of,
};

// (x, w, gate) {transpose_b?} -> x w where the gate is above 0, and otherwise 0.
constexpr OpDef kGatedMatmul{
    .name = "gated_matmul",
    .min_inputs = 3,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 2, matmul_type(op));
          op.add_output(op.input(2));
        },
    .kernel =
        [](KernelContext& op) {
          expect_like(op, 2, op.input(0), with_last(shape_of(op, 0), shape_of(op, 2).back()));
          matmul(op, {.gate = read(op, 2)});
        },
    .multiplications = multiplications_of,
};

void gather_concat(KernelContext& op) {
  const int64_t samples = op.input(op.inputs() - 1).samples();
  const int64_t total = op.output_var().type.shape[1];
  float* out = make_output(op, {}, {samples, total});
  int64_t column = 0;
  for (int i = 0; i < op.inputs(); ++i) {
    const Tensor* rows = is_gather(op.attrs(), i) ? &op.input(i++).data : nullptr;
    const Tensor& part = op.input(i).data;
    expect_shape(op, i, part.shape().with_rows(samples));
    if (samples == 0) continue;
    int64_t width = part.row_size();
    if (rows == nullptr) {
      copy_runs(reinterpret_cast<std::byte*>(out + column), total, part.bytes().data(), width,
                samples, width, DType::kFloat32);
    } else {
      width *= rows->row_size();
      check_positions(part.read<int64_t>(), rows->rows());
      gather_rows(out + column, *rows, part.read<int64_t>(), part.row_size(), total - width);
    }
    column += width;
  }
}

// (parts...) {gathers} -> [batch, n]: the parts flattened, side by side.
constexpr OpDef kGatherConcat{
    .name = "gather_concat",
    .max_inputs = kAnyNumber,
    .infer =
        [](ShapeContext& op) { op.add_output(dense({kBatch, joined_width(op, op.inputs())})); },
    .kernel = gather_concat,
};

constexpr std::array kFusedOps{&kLinearLayer, &kGatedMatmul, &kGatherConcat};

}  // namespace

Family fused_ops() { return kFusedOps; }

}  // namespace cleave::math
