// Ops over classes, which are the last axis.
#include "operators/math/softmax.h"

#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/ir/structural_ops.h"
#include "operators/math/families.h"
#include "operators/math/in_batch.h"
#include "operators/math/operands.h"
#include "operators/math/vector_math.h"

namespace cleave::math {
namespace {

const Type& classes_input(const ShapeContext& op, int input) {
  const Type& type = float_input(op, input);
  const int rank = type.shape.rank();
  if (rank == 0 || type.shape.back() == kBatch || (is_ragged(type) && rank == 2)) {
    fail("the last axis of '{}' cannot be the batch or a list", op.input_var(input).name);
  }
  return type;
}

Type per_row(const Type& type, DType dtype) {
  return {type.kind, dtype, subshape(type.shape, 0, type.shape.rank() - 1)};
}

Shape per_row(const Shape& shape) { return subshape(shape, 0, shape.rank() - 1); }

std::string row_sums(GradBuilder& g, const std::string& x) {
  const Ints last{g.type_of(x).shape.rank() - 1};
  return g.emit("reduce_sum", {x}, {{"axes", last}, {"keepdims", true}});
}

// y = x minus the highest of its row, so that no exponential overflows. `x` and `y` differ.
void shift_rows(const float* x, float* y, int64_t size, int64_t classes) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  vectorized([=] {
    for (int64_t at = 0; at < size; at += classes) {
      const float highest = fold_row(
          classes, kLowest, [=](auto& lanes, int64_t i) { lanes.load(x + at + i); },
          [](auto& most, const auto& next) { most = most < next ? next : most; });
      for_each_element(classes, [=, shift = std::max(highest, kLowest)](int64_t i) {
        y[at + i] = x[at + i] - shift;
      });
    }
  });
}

// Calls visit(position, size, room for as many floats) for runs of whole rows that stay in cache.
void for_each_block(const Tensor& x, auto visit) {
  const int64_t most = round_up(2048, std::max<int64_t>(x.shape().back(), 1));
  Tensor room(DType::kFloat32, {most});
  for (int64_t at = 0; at < x.size(); at += most) {
    visit(at, std::min(most, x.size() - at), room.write<float>().data());
  }
}

void softmax(KernelContext& op) {
  const bool masked = op.inputs() == 2;
  if (masked) expect_like(op, 1, op.input(0), shape_of(op, 0));
  const int64_t classes = shape_of(op, 0).back();
  const float* x = read(op, 0);
  const float* mask = masked ? read(op, 1) : nullptr;
  float* y = make_output(op, op.input(0));
  for_each_block(op.input(0).data, [=](int64_t first, int64_t size, float* powers) {
    if (masked) {
      vectorized([=] {
        for_each_element(size, [=](int64_t i) {
          const float score = x[first + i];
          y[first + i] = mask[first + i] != 0 ? score : -std::numeric_limits<float>::infinity();
        });
      });
    }
    shift_rows((masked ? y : x) + first, powers, size, classes);
    maps().of<Exp>().value(powers, powers, powers, size);
    vectorized([=] {
      for (int64_t at = 0; at < size; at += classes) {
        const float total = sum_of_row(powers + at, classes);
        for_each_element(classes, [=, share = total == 0 ? 0 : 1 / total](int64_t i) {
          y[first + at + i] = powers[at + i] * share;
        });
      }
    });
  });
}

// (x, mask?) -> probabilities; 0 where the mask is 0, even if that is a whole row.
constexpr OpDef kSoftmax{
    .name = "softmax",
    .max_inputs = 2,
    .infer =
        [](ShapeContext& op) {
          if (op.inputs() == 2) expect_type(op, 1, op.input(0));
          op.add_output(classes_input(op, 0));
        },
    .gradient =
        [](GradBuilder& g) {
          const std::string mean = row_sums(g, g.emit("multiply", {g.grad(), g.output()}));
          g.add_grad(0, g.emit("multiply", {g.output(), g.emit("subtract", {g.grad(), mean})}));
        },
    .kernel = softmax,
};

void log_softmax(KernelContext& op) {
  const int64_t classes = shape_of(op, 0).back();
  const float* x = read(op, 0);
  float* y = make_output(op, op.input(0));
  for_each_block(op.input(0).data, [=](int64_t first, int64_t size, float* shifted) {
    shift_rows(x + first, shifted, size, classes);
    maps().of<Exp>().value(shifted, shifted, y + first, size);
    vectorized([=] {
      for (int64_t at = 0; at < size; at += classes) {
        const float log_total = std::log(sum_of_row(y + first + at, classes));
        for_each_element(classes,
                         [=](int64_t i) { y[first + at + i] = shifted[at + i] - log_total; });
      }
    });
  });
}

constexpr OpDef kLogSoftmax{
    .name = "log_softmax",
    .infer = [](ShapeContext& op) { op.add_output(classes_input(op, 0)); },
    .gradient =
        [](GradBuilder& g) {
          const std::string shares =
              g.emit("multiply", {g.emit("exp", {g.output()}), row_sums(g, g.grad())});
          g.add_grad(0, g.emit("subtract", {g.grad(), shares}));
        },
    .kernel = log_softmax,
};

// Calls visit(row, position in input 0) for the class that input 1 gives each row.
template <typename Visit>
void for_each_picked(const KernelContext& op, Visit visit) {
  const int64_t classes = shape_of(op, 0).back();
  expect_like(op, 1, op.input(0), per_row(shape_of(op, 0)));
  int64_t row = 0;
  for (const int64_t label : op.input(1).data.read<int64_t>()) {
    if (label < 0 || label >= classes) fail("the class {} is outside 0 to {}", label, classes - 1);
    visit(row, (row * classes) + label);
    ++row;
  }
}

Type picked_type(const ShapeContext& op) {
  expect_type(op, 1, per_row(classes_input(op, 0), DType::kInt64));
  return per_row(op.input(0), DType::kFloat32);
}

// ([..., classes], int64[...]) -> [...], each row's element of that class.
constexpr OpDef kPick{
    .name = "pick",
    .min_inputs = 2,
    .traits = kLinearInFirst,
    .infer = [](ShapeContext& op) { op.add_output(picked_type(op)); },
    .gradient =
        [](GradBuilder& g) {
          g.add_grad(0, g.emit("pick_grad", {g.input(0), g.input(1), g.grad()}));
        },
    .kernel =
        [](KernelContext& op) {
          const float* x = read(op, 0);
          float* out = make_output(op, op.input(1));
          for_each_picked(op, [=](int64_t row, int64_t at) { out[row] = x[at]; });
        },
};

constexpr OpDef kPickGrad{
    .name = "pick_grad",
    .min_inputs = 3,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 2, picked_type(op));
          op.add_output(op.input(0));
        },
    .kernel =
        [](KernelContext& op) {
          expect_like(op, 2, op.input(1), shape_of(op, 1));
          const float* dy = read(op, 2);
          float* dx = make_zeros(op, op.input(0), shape_of(op, 0));
          for_each_picked(op, [=](int64_t row, int64_t at) { dx[at] = dy[row]; });
        },
};

// ([..., classes]) -> int64[...], the first of each row's highest.
constexpr OpDef kArgmax{
    .name = "argmax",
    .infer = [](ShapeContext& op) { op.add_output(per_row(classes_input(op, 0), DType::kInt64)); },
    .kernel =
        [](KernelContext& op) {
          const Shape shape = per_row(shape_of(op, 0));
          const int64_t classes = shape_of(op, 0).back();
          const float* x = read(op, 0);
          auto* out = make_output<int64_t>(op, op.input(0), shape);
          for (int64_t row = 0, rows = shape.elements(); row < rows; ++row, x += classes) {
            out[row] = argmax_of(x, classes);
          }
        },
};

void in_batch_offsets(KernelContext& op) {
  const InBatch batch(op);
  const auto* ids = read<int64_t>(op, 0);
  const float* seen = batch.has_counts ? read(op, 1) : nullptr;
  auto& offsets = op.scratch<std::vector<ItemOffsets>>();
  offsets.resize(batch.items);
  float* out = make_output(op, {}, {batch.queries, batch.items});
  vectorized([=, items = offsets.data()] {
    for (int64_t item = 0; item < batch.items; ++item)
      items[item] = offsets_of(ids, batch.items, item, seen);
    for (int64_t query = 0; query < batch.queries; ++query) {
      float* row = out + (query * batch.items);
      for (int64_t item = 0; item < batch.items; ++item)
        row[item] = offset_at(ids, items, batch.first_query + query, item);
    }
  });
}

void infer_in_batch_offsets(ShapeContext& op) {
  const bool is_joined = !op.input(0).shape.has_batch();
  const int64_t items = is_joined ? kDynamic : kBatch;
  const int of_items = op.inputs() - (is_joined ? 1 : 0);
  if (of_items < 1 || of_items > 2) fail("the items have ids, and may have counts");
  expect_type(op, 0, dense({items}, DType::kInt64));
  if (of_items == 2) expect_type(op, 1, dense({items, 1}));
  if (is_joined) expect_type(op, of_items, dense({kBatch}, DType::kInt64));
  op.add_output(dense({kBatch, kDynamic}));
}

constexpr OpDef kInBatchOffsets{
    .name = ops::kInBatchOffsets,
    .max_inputs = 3,
    .traits = kMixesSamples,
    .infer = infer_in_batch_offsets,
    .kernel = in_batch_offsets,
};

constexpr std::array kSoftmaxOps{&kSoftmax,  &kLogSoftmax, &kPick,
                                 &kPickGrad, &kArgmax,     &kInBatchOffsets};

}  // namespace

Family softmax_ops() { return kSoftmaxOps; }

}  // namespace cleave::math
