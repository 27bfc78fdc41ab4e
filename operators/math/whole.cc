// The ops that `recognize` makes of several that pass over the same rows.
#include <array>
#include <cmath>

#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "operators/math/embedding.h"
#include "operators/math/families.h"

namespace cleave::math {
namespace {

// The type with one number for each row.
Type rows_input(const ShapeContext& op, int input) {
  const Type& type = float_input(op, input);
  if (type.shape.rank() < 2 || type.shape.back() < 0) {
    fail("'{}' must be rows of a known length", op.input_var(input).name);
  }
  return with_shape(type, with_last(type.shape, 1));
}

// Calls visit(row, its position, width) for each row of the first input.
void for_each_row(const KernelContext& op, auto visit) {
  vectorized([=, rows = leading_rows(shape_of(op, 0)), length = shape_of(op, 0).back()] {
    with_width(length, [=](auto width) {
      for (int64_t row = 0; row < rows; ++row) visit(row, row * width, width);
    });
  });
}

void standardize(KernelContext& op) {
  const auto epsilon = static_cast<float>(op.attrs().get<double>("epsilon"));
  const auto share = static_cast<float>(1 / static_cast<double>(shape_of(op, 0).back()));
  const float* x = read(op, 0);
  float* y = make_output(op, op.input(0));
  op.output(1).index = op.input(0).index;
  float* deviations = op.output(1).data.reset<float>(with_last(shape_of(op, 0), 1)).data();
  for_each_row(op, [=](int64_t row, int64_t at, auto width) {
    const float mean = sum_of_row(x + at, width) * share;
    const float squares = sum_of_terms(width, [=](auto& lanes, int64_t i) {
      lanes.load(x + at + i);
      lanes.v = (lanes.v - mean) * (lanes.v - mean);
    });
    const float deviation = deviations[row] = std::sqrt((squares * share) + epsilon);
    for_each_element(width, [=, inverse = 1 / deviation](int64_t i) {
      y[at + i] = (x[at + i] - mean) * inverse;
    });
  });
}

// (x) {epsilon} -> each row less its mean and over its deviation, and that deviation.
constexpr OpDef kStandardize{
    .name = "standardize",
    .infer =
        [](ShapeContext& op) {
          std::ignore = op.attrs().get<double>("epsilon");
          op.add_output(op.input(0));
          op.add_output(rows_input(op, 0));
        },
    .kernel = standardize,
};

void standardize_grad(KernelContext& op) {
  expect_like(op, 1, op.input(0), with_last(shape_of(op, 0), 1));
  expect_like(op, 2, op.input(0), shape_of(op, 0));
  const float share = 1 / static_cast<float>(shape_of(op, 0).back());
  const float* y = read(op, 0);
  const float* deviations = read(op, 1);
  const float* dy = read(op, 2);
  float* dx = make_output(op, op.input(0));
  for_each_row(op, [=](int64_t row, int64_t at, auto width) {
    const float mean = sum_of_row(dy + at, width) * share;
    const float along = dot(dy + at, y + at, width) * share;
    for_each_element(width, [=, inverse = 1 / deviations[row]](int64_t i) {
      dx[at + i] = (dy[at + i] - mean - (y[at + i] * along)) * inverse;
    });
  });
}

// (both outputs of standardize, the first one's gradient) -> the gradient of its input.
constexpr OpDef kStandardizeGrad{
    .name = "standardize_grad",
    .min_inputs = 3,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 1, rows_input(op, 0));
          expect_type(op, 2, op.input(0));
          op.add_output(op.input(0));
        },
    .kernel = standardize_grad,
};

// (probabilities, their gradient) -> the gradient of the scores.
constexpr OpDef kSoftmaxGrad{
    .name = "softmax_grad",
    .min_inputs = 2,
    .infer =
        [](ShapeContext& op) {
          rows_input(op, 0);
          expect_type(op, 1, op.input(0));
          op.add_output(op.input(0));
        },
    .kernel =
        [](KernelContext& op) {
          expect_like(op, 1, op.input(0), shape_of(op, 0));
          for_each_row(op, [y = read(op, 0), dy = read(op, 1), dx = make_output(op, op.input(0))](
                               int64_t /*row*/, int64_t at, auto width) {
            for_each_element(width, [=, mean = dot(dy + at, y + at, width)](int64_t i) {
              dx[at + i] = y[at + i] * (dy[at + i] - mean);
            });
          });
        },
};

// Any input from `weights` on has a number for each position.
Type pooled_type(const ShapeContext& op, int weights) {
  const Type each = gathered_type(op, 0, 1);
  if (each.shape.rank() != 3 || !each.shape.has_batch())
    fail("each sample must have a list of positions");
  if (op.inputs() > weights) expect_type(op, weights, with_shape(each, with_last(each.shape, 1)));
  return dense({kBatch, each.shape[2]});
}

// Checks the positions too. Null if there is no such input.
const float* weights_of(const KernelContext& op, int input) {
  check_positions(op.input(1).data.read<int64_t>(), shape_of(op, 0)[0]);
  if (op.inputs() <= input) return nullptr;
  expect_like(op, input, op.input(1), appended(shape_of(op, 1), 1));
  return read(op, input);
}

// Calls visit(sample, where its list starts, the positions in it, width).
void for_each_list(const KernelContext& op, auto visit) {
  const Value& lists = op.input(1);
  const auto positions = lists.data.read<int64_t>();
  const int64_t* offsets =
      lists.kind == VarKind::kRagged ? lists.index.read<int64_t>().data() : nullptr;
  vectorized(
      [=, samples = lists.samples(), length = lists.data.row_size(), floats = shape_of(op, 0)[1]] {
        const auto start = [=](int64_t sample) {
          return offsets == nullptr ? sample * length : offsets[sample];
        };
        with_width(floats, [=](auto width) {
          for (int64_t sample = 0; sample < samples; ++sample) {
            visit(sample, start(sample),
                  positions.subspan(start(sample), start(sample + 1) - start(sample)), width);
          }
        });
      });
}

void gather_sum(KernelContext& op) {
  const float* weights = weights_of(op, 2);
  const float* rows = read(op, 0);
  float* out = make_output(op, {}, {op.input(1).samples(), shape_of(op, 0)[1]});
  for_each_list(op, [=](int64_t sample, int64_t first, std::span<const int64_t> positions,
                        auto width) {
    for_each_wide_piece(width, [=](auto&& sum, int64_t at) {
      for (int64_t i = 0; i < std::ssize(positions); ++i) {
        if (positions[i] < 0) continue;
        sum.add(rows + (positions[i] * width) + at, weights == nullptr ? 1 : weights[first + i]);
      }
      sum.store(out + (sample * width) + at);
    });
  });
}

// (rows, a list of positions for each sample, their weights?) -> the sum of each list's rows.
constexpr OpDef kGatherSum{
    .name = "gather_sum",
    .min_inputs = 2,
    .max_inputs = 3,
    .infer = [](ShapeContext& op) { op.add_output(pooled_type(op, 2)); },
    .kernel = gather_sum,
};

void gather_sum_grad(KernelContext& op) {
  const Shape& shape = shape_of(op, 0);
  expect_shape(op, 2, {op.input(1).samples(), shape[1]});
  const float* weights = weights_of(op, 3);
  const float* dy = read(op, 2);
  float* rows = make_output(op, {}, shape);
  for_each_share(op.input(1).data.size(), shape[1], [&](const RowShare& share) {
    zero_rows(rows, shape[0], shape[1], share);
    for_each_list(
        op, [=](int64_t sample, int64_t first, std::span<const int64_t> positions, auto width) {
          share.for_each_own(positions, [=](int64_t i) {
            float* row = rows + (positions[i] * width);
            for_each_piece(width, [=](auto&& sum, int64_t at) {
              sum.load(row + at);
              sum.add(dy + (sample * width) + at, weights == nullptr ? 1 : weights[first + i]);
              sum.store(row + at);
            });
          });
        });
  });
}

// (rows, positions, the gradient of gather_sum, weights?) -> the gradient of the rows.
constexpr OpDef kGatherSumGrad{
    .name = "gather_sum_grad",
    .min_inputs = 3,
    .max_inputs = 4,
    .traits = kSumsBatch,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 2, pooled_type(op, 3));
          op.add_output(op.input(0));
        },
    .kernel = gather_sum_grad,
};

constexpr std::array kWholeOps{&kStandardize, &kStandardizeGrad, &kSoftmaxGrad, &kGatherSum,
                               &kGatherSumGrad};

}  // namespace

Family whole_ops() { return kWholeOps; }

}  // namespace cleave::math
