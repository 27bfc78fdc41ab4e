#include "operators/math/product.h"

#include <array>

#include "framework/ir/structural_ops.h"
#include "operators/math/broadcast.h"
#include "operators/math/families.h"
#include "operators/math/gemm_bfloat16.h"
#include "operators/math/shapes.h"

namespace cleave::math {
namespace {

// An input with all axes but the last as rows.
Matrix as_matrix(const KernelContext& op, int input) {
  const Shape& shape = shape_of(op, input);
  return {.data = read(op, input), .rows = leading_rows(shape), .columns = shape.back()};
}

void expect_inner_lengths(int64_t a, int64_t b) {
  if (a != b) fail("the inner lengths differ: {} and {}", to_string(Shape{a}), to_string(Shape{b}));
}

const Type& vectors_input(const ShapeContext& op, int input) {
  const Type& type = float_input(op, input);
  if (type.shape.rank() == 0 || type.shape.back() < 0) {
    fail("the last axis of '{}' must have a known length", op.input_var(input).name);
  }
  return type;
}

// A smaller weight would not repay the rounding.
bool rounds(const KernelContext& op, int64_t rows, int64_t columns) {
  return op.options().bfloat16 && std::min(rows, columns) >= 64;
}

// Its shape only.
Matrix weight_input(const ShapeContext& op, int input) {
  const Shape& shape = float_input(op, input).shape;
  if (shape.rank() != 2 || !shape.is_static()) {
    fail("'{}' must be a matrix of known shape", op.input_var(input).name);
  }
  return Matrix{.rows = shape[0], .columns = shape[1]}.transposed(op.attrs().flag("transpose_b"));
}

Attrs transposing(bool a, bool b) {
  Attrs attrs;
  if (a) attrs.set("transpose_a", true);
  if (b) attrs.set("transpose_b", true);
  return attrs;
}

// ([..., k], static [k, n]) {transpose_b?, packed?} -> [..., n]
constexpr OpDef kMatmul{
    .name = "matmul",
    .min_inputs = 2,
    .traits = kMultilinear,
    .infer = [](ShapeContext& op) { op.add_output(matmul_type(op)); },
    .gradient =
        [](GradBuilder& g) {
          const bool transposed = g.attrs().flag("transpose_b");
          g.add_grad(0, g.emit("matmul", {g.grad(), g.input(1)}, transposing(false, !transposed)));
          g.add_grad(1, g.emit("outer_sum", transposed ? Names{g.grad(), g.input(0)}
                                                       : Names{g.input(0), g.grad()}));
        },
    .kernel = [](KernelContext& op) { matmul(op, {}); },
    .multiplications = multiplications_of,
};

// ([..., m], [..., n]) -> [m, n], the sum of the outer products of their rows.
constexpr OpDef kOuterSum{
    .name = "outer_sum",
    .min_inputs = 2,
    .traits = kSumsBatch | kMultilinear,
    .infer =
        [](ShapeContext& op) {
          const Type& a = vectors_input(op, 0);
          const int64_t n = vectors_input(op, 1).shape.back();
          expect_type(op, 1, with_shape(a, with_last(a.shape, n)));
          op.add_output(dense({a.shape.back(), n}));
        },
    .gradient =
        [](GradBuilder& g) {
          g.add_grad(0, g.emit("matmul", {g.input(1), g.grad()}, transposing(false, true)));
          g.add_grad(1, g.emit("matmul", {g.input(0), g.grad()}));
        },
    .kernel =
        [](KernelContext& op) {
          const Matrix a = as_matrix(op, 0);
          const Matrix b = as_matrix(op, 1);
          expect_like(op, 1, op.input(0), with_last(shape_of(op, 0), b.columns));
          const Result out{make_output(op, {}, {a.columns, b.columns}), b.columns};
          rounds(op, a.columns, b.columns) ? multiply_rounded(a.transposed(), b, out)
                                           : multiply(a.transposed(), b, out);
        },
    .multiplications =
        [](KernelContext& op) { return op.input(0).data.size() * shape_of(op, 1).back(); },
};

void infer_batch_matmul(ShapeContext& op) {
  for (int i = 0; i < 2; ++i) {
    const Shape& shape = float_input(op, i).shape;
    if (is_ragged(op.input(i))) fail("lists must be pooled or padded first");
    if (shape.rank() < 2 || !subshape(shape, shape.rank() - 2, shape.rank()).is_static()) {
      fail("the last two axes of '{}' must have known lengths", op.input_var(i).name);
    }
  }
  const Stack a(op.input(0).shape, op.attrs().flag("transpose_a"));
  const Stack b(op.input(1).shape, op.attrs().flag("transpose_b"));
  expect_inner_lengths(a.first.columns, b.first.rows);
  const Shape leading = broadcast(a.leading, b.leading);
  op.add_output(dense(appended(appended(leading, a.first.rows), b.first.columns)));
}

void batch_matmul_gradient(GradBuilder& g) {
  const bool flip_a = g.attrs().flag("transpose_a");
  const bool flip_b = g.attrs().flag("transpose_b");
  const auto product = [&](const std::string& a, bool flip, const std::string& b, bool flop) {
    return g.emit("batch_matmul", {a, b}, transposing(flip, flop));
  };
  const std::string da = flip_a ? product(g.input(1), flip_b, g.grad(), true)
                                : product(g.grad(), false, g.input(1), !flip_b);
  const std::string db = flip_b ? product(g.grad(), true, g.input(0), flip_a)
                                : product(g.input(0), !flip_a, g.grad(), false);
  g.add_grad(0, sum_to(g, da, g.type_of(g.input(0))));
  g.add_grad(1, sum_to(g, db, g.type_of(g.input(1))));
}

void batch_matmul(KernelContext& op) {
  const Stack a(shape_of(op, 0), op.attrs().flag("transpose_a"));
  const Stack b(shape_of(op, 1), op.attrs().flag("transpose_b"));
  const Shape leading = broadcast(a.leading, b.leading);
  const float* left = read(op, 0);
  const float* right = read(op, 1);
  float* out = make_output(op, {}, appended(appended(leading, a.first.rows), b.first.columns));
  const Walk walk(leading, broadcast_strides(a.leading, leading),
                  broadcast_strides(b.leading, leading));
  walk.for_each_run([&](int64_t at, int64_t in_a, int64_t in_b) {
    for (int64_t i = 0; i < walk.run_length(); ++i) {
      multiply(a.at(left, in_a + (i * walk.step_a())), b.at(right, in_b + (i * walk.step_b())),
               {out + ((at + i) * a.first.rows * b.first.columns), b.first.columns});
    }
  });
}

// ([..., m, k], [..., k, n]) {transpose_a?, transpose_b?} -> [..., m, n], with broadcasting.
constexpr OpDef kBatchMatmul{
    .name = "batch_matmul",
    .min_inputs = 2,
    .traits = kMultilinear,
    .infer = infer_batch_matmul,
    .gradient = batch_matmul_gradient,
    .kernel = batch_matmul,
    .multiplications =
        [](KernelContext& op) {
          return op.output().data.size() *
                 Stack(shape_of(op, 0), op.attrs().flag("transpose_a")).first.columns;
        },
};

const Type& samples_input(const ShapeContext& op, int input) {
  const Type& type = vectors_input(op, input);
  expect_type(op, input, dense({kBatch, type.shape.back()}));
  return type;
}

// Of this trainer, or of all.
int64_t width_of_samples(const ShapeContext& op, int input) {
  const int64_t width = vectors_input(op, input).shape.back();
  if (op.input(input) != dense({kDynamic, width})) samples_input(op, input);
  return width;
}

constexpr OpDef kPairwiseDot{
    .name = ops::kPairwiseDot,
    .min_inputs = 2,
    .traits = kMixesSamples | kMultilinear,
    .infer =
        [](ShapeContext& op) {
          expect_inner_lengths(samples_input(op, 0).shape.back(), width_of_samples(op, 1));
          op.add_output(dense({kBatch, kDynamic}));
        },
    .gradient =
        [](GradBuilder& g) {
          Attrs of_second = transposing(true, false);
          if (!g.type_of(g.input(1)).shape.has_batch()) of_second.set("joined", true);
          g.add_grad(0, g.emit("pairwise_dot_grad", {g.grad(), g.input(1)}));
          g.add_grad(1, g.emit("pairwise_dot_grad", {g.grad(), g.input(0)}, of_second));
        },
    .kernel =
        [](KernelContext& op) {
          const Matrix a = as_matrix(op, 0);
          const Matrix b = as_matrix(op, 1);
          multiply(a, b.transposed(), {make_output(op, {}, {a.rows, b.rows}), b.rows});
        },
    .multiplications = multiplications_of,
};

// ([batch, ?], [batch or ?, k]) {transpose_a?, joined?} -> their product. With `joined`, its rows
// are the samples of all trainers.
constexpr OpDef kPairwiseDotGrad{
    .name = "pairwise_dot_grad",
    .min_inputs = 2,
    .traits = kMixesSamples | kMultilinear,
    .infer =
        [](ShapeContext& op) {
          std::ignore = op.attrs().flag("transpose_a");
          expect_type(op, 0, dense({kBatch, kDynamic}));
          op.add_output(
              dense({op.attrs().flag("joined") ? kDynamic : kBatch, width_of_samples(op, 1)}));
        },
    .kernel =
        [](KernelContext& op) {
          const Matrix a = as_matrix(op, 0).transposed(op.attrs().flag("transpose_a"));
          const Matrix b = as_matrix(op, 1);
          expect_shape(op, 1, {a.columns, b.columns});
          multiply(a, b, {make_output(op, {}, {a.rows, b.columns}), b.columns});
        },
    .multiplications = multiplications_of,
};

// (static [k, n]) {transpose_b?} -> the same as Panels or Halves, for products that have
// {packed = n} and the same `transpose_b`.
constexpr OpDef kPack{
    .name = "pack",
    .infer =
        [](ShapeContext& op) {
          const Matrix b = weight_input(op, 0);
          op.add_output(dense({Panels::size_of(b.rows, b.columns)}));
        },
    .kernel =
        [](KernelContext& op) {
          const Matrix b = as_matrix(op, 0).transposed(op.attrs().flag("transpose_b"));
          float* room = make_output(op, {}, op.output_var().type.shape);
          // The trace would take what was left in the padding for a NaN.
          if (op.options().trace_non_finite) std::fill_n(room, op.output_var().type.shape[0], 0.0F);
          rounds(op, b.rows, b.columns) ? void(Halves::of(b, room)) : void(Panels::pack(b, room));
        },
};

constexpr std::array kProductOps{&kMatmul,      &kOuterSum,        &kBatchMatmul,
                                 &kPairwiseDot, &kPairwiseDotGrad, &kPack};

}  // namespace

Type matmul_type(const ShapeContext& op) {
  const Type& a = vectors_input(op, 0);
  if (const auto columns = op.attrs().get_if<int64_t>("packed")) {
    const Shape weight = known_shape({a.shape.back(), *columns});
    expect_type(op, 1, dense({Panels::size_of(weight[0], weight[1])}));
    return with_shape(a, with_last(a.shape, *columns));
  }
  const Matrix b = weight_input(op, 1);
  expect_inner_lengths(a.shape.back(), b.rows);
  return with_shape(a, with_last(a.shape, b.columns));
}

void matmul(KernelContext& op, const Epilogue& epilogue) {
  const Matrix a = as_matrix(op, 0);
  const int64_t columns = op.output_var().type.shape.back();
  const Result out{make_output(op, op.input(0), with_last(shape_of(op, 0), columns)), columns,
                   epilogue};
  const bool transposed = op.attrs().flag("transpose_b");
  const bool is_rounded = rounds(op, a.columns, columns);
  if (op.attrs().has("packed")) {
    const float* b = read(op, 1);
    is_rounded
        ? multiply(a, Halves{reinterpret_cast<const uint16_t*>(b), a.columns, columns, transposed},
                   out)
        : multiply(a, Panels::packed(b, a.columns, columns), out);
    return;
  }
  const Matrix b = as_matrix(op, 1).transposed(transposed);
  is_rounded ? multiply_rounded(a, b, out) : multiply(a, b, out);
}

int64_t multiplications_of(KernelContext& op) {
  return op.output().data.size() * shape_of(op, 0).back();
}

Family product_ops() { return kProductOps; }

}  // namespace cleave::math
