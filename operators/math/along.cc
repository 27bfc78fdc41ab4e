// Ops along one axis of each sample: the greatest element, running sums, and taking by index.
#include "operators/math/along.h"

#include <algorithm>
#include <array>

#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "operators/math/binary.h"
#include "operators/math/families.h"

namespace cleave::math {
namespace {

Shape without_axis(const Shape& shape, int axis) {
  Shape result = subshape(shape, 0, axis);
  for (int rest = axis + 1; rest < shape.rank(); ++rest) result.push_back(shape[rest]);
  return result;
}

Type greatest_type(const ShapeContext& op) {
  const Type& type = float_input(op, 0);
  if (is_ragged(type) && op.attrs().get<int64_t>("axis") == 1) {
    return dense(without_axis(type.shape, 1));
  }
  return with_shape(type, without_axis(type.shape, known_axis(op, type)));
}

Runs runs_of(const KernelContext& op) {
  const Value& x = op.input(0);
  return {x, op.attrs(), x.kind == VarKind::kRagged ? x.index.read<int64_t>().data() : nullptr};
}

void reduce_max(KernelContext& op) {
  const Runs runs = runs_of(op);
  const float* x = read(op, 0);
  float* out = make_zeros(op, runs.offsets == nullptr ? op.input(0) : Value(), runs.shape);
  vectorized([=, width = runs.width] {
    for (int64_t run = 0; run < runs.count; ++run) {
      float* const most = out + (run * width);
      const int64_t first = runs.first_row(run);
      const int64_t end = runs.first_row(run + 1);
      if (width == 1 && end > first) {
        *most = fold_row(
            end - first, x[first], [=](auto& lanes, int64_t at) { lanes.load(x + first + at); },
            [](auto& greatest, const auto& next) {
              // NOLINTNEXTLINE(misc-redundant-expression): only a NaN differs from itself.
              greatest = greatest < next ? next : next == next ? greatest : next;
            });
        continue;
      }
      for (int64_t row = first; row < end; ++row) {
        const float* const next = x + (row * width);
        if (row == first) copy_row(most, next, width);
        for (int64_t i = 0; i < width; ++i) most[i] = Maximum()(most[i], next[i]);
      }
    }
  });
}

// (x) {axis} -> the greatest along an axis of known length, or of each list; 0 for an empty list.
constexpr OpDef kReduceMax{
    .name = "reduce_max",
    .infer = [](ShapeContext& op) { op.add_output(greatest_type(op)); },
    .gradient =
        [](GradBuilder& g) {
          g.add_grad(0, g.emit("reduce_max_grad", {g.input(0), g.output(), g.grad()}, g.attrs()));
        },
    .kernel = reduce_max,
};

void reduce_max_grad(KernelContext& op) {
  const Runs runs = runs_of(op);
  for (const int input : {1, 2}) expect_shape(op, input, runs.shape);
  const float* x = read(op, 0);
  const float* y = read(op, 1);
  Tensor unspent = op.input(2).data;
  float* left = unspent.write<float>().data();
  float* dx = make_output(op, op.input(0));
  vectorized([=, width = runs.width] {
    for (int64_t run = 0; run < runs.count; ++run) {
      for (int64_t row = runs.first_row(run), end = runs.first_row(run + 1); row < end; ++row) {
        for (int64_t i = 0, at = run * width; i < width; ++i, ++at) {
          const bool takes = is_same(x[(row * width) + i], y[at]);
          dx[(row * width) + i] = takes ? left[at] : 0;
          left[at] = takes ? 0 : left[at];
        }
      }
    }
  });
}

// (x, its reduce_max, that one's gradient) {axis} -> that gradient for the first of the greatest.
constexpr OpDef kReduceMaxGrad{
    .name = "reduce_max_grad",
    .min_inputs = 3,
    .infer =
        [](ShapeContext& op) {
          for (const int input : {1, 2}) expect_type(op, input, greatest_type(op));
          op.add_output(op.input(0));
        },
    .kernel = reduce_max_grad,
};

void cumsum(KernelContext& op) {
  const Runs runs = runs_of(op);
  const float* x = read(op, 0);
  float* out = make_output(op, op.input(0));
  const int64_t step = op.attrs().flag("reverse") ? -runs.width : runs.width;
  vectorized([=, width = runs.width] {
    for (int64_t run = 0; run < runs.count; ++run) {
      const int64_t rows = runs.first_row(run + 1) - runs.first_row(run);
      int64_t at = (runs.first_row(run) + (step < 0 ? rows - 1 : 0)) * width;
      for (int64_t row = 0; row < rows; ++row, at += step) {
        for (int64_t i = at; i < at + width; ++i) out[i] = row == 0 ? x[i] : out[i - step] + x[i];
      }
    }
  });
}

// (x) {axis, reverse?} -> each element plus those before it, or after it.
constexpr OpDef kCumsum{
    .name = "cumsum",
    .traits = kLinear,
    .infer =
        [](ShapeContext& op) {
          greatest_type(op);
          std::ignore = op.attrs().flag("reverse");
          op.add_output(op.input(0));
        },
    .gradient =
        [](GradBuilder& g) {
          Attrs attrs = g.attrs();
          attrs.set("reverse", !attrs.flag("reverse"));
          g.add_grad(0, g.emit("cumsum", {g.grad()}, attrs));
        },
    .kernel = cumsum,
};

Type taken_type(const ShapeContext& op) {
  const Type& type = array_input(op, 0);
  const Type& indices = array_input(op, 1, DType::kInt64);
  const int axis = known_axis(op, type);
  if (indices.shape.rank() != type.shape.rank() || indices.shape[axis] < 0 ||
      with_dtype(indices, type.dtype) !=
          with_shape(type, with_length(type.shape, axis, indices.shape[axis]))) {
    fail("the indices can differ from the value only in their length along axis {}", axis);
  }
  return with_dtype(indices, type.dtype);
}

// Calls visit(position among the indices, position in x).
void for_each_index(const KernelContext& op, auto visit) {
  const Around whole = around_taken(op);
  const auto indices = op.input(1).data.read<int64_t>();
  const int64_t rows = whole.outer == 0 ? 0 : std::ssize(indices) / whole.outer / whole.inner;
  for (int64_t outer = 0, at = 0; outer < whole.outer; ++outer) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < whole.inner; ++i, ++at) {
        if (indices[at] < 0 || indices[at] >= whole.length) {
          fail("the index {} is outside 0 to {}", indices[at], whole.length - 1);
        }
        visit(at, (((outer * whole.length) + indices[at]) * whole.inner) + i);
      }
    }
  }
}

template <typename T>
void take_along(KernelContext& op) {
  const T* x = read<T>(op, 0);
  T* out = make_output<T>(op, op.input(1));
  for_each_index(op, [=](int64_t part, int64_t whole) { out[part] = x[whole]; });
}

// (x, indices) {axis} -> as NumPy's take_along_axis, without broadcasting.
constexpr OpDef kTakeAlong{
    .name = "take_along",
    .min_inputs = 2,
    .traits = kLinearInFirst,
    .infer = [](ShapeContext& op) { op.add_output(taken_type(op)); },
    .gradient =
        [](GradBuilder& g) {
          g.add_grad(0, g.emit("take_along_grad", {g.input(0), g.input(1), g.grad()}, g.attrs()));
        },
    .kernel =
        [](KernelContext& op) {
          (op.input(0).data.dtype() == DType::kFloat32 ? take_along<float>
                                                       : take_along<int64_t>)(op);
        },
};

constexpr OpDef kTakeAlongGrad{
    .name = "take_along_grad",
    .min_inputs = 3,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 2, taken_type(op));
          op.add_output(float_input(op, 0));
        },
    .kernel =
        [](KernelContext& op) {
          expect_like(op, 2, op.input(1), shape_of(op, 1));
          const float* dy = read(op, 2);
          float* dx = make_zeros(op, op.input(0), shape_of(op, 0));
          for_each_index(op, [=](int64_t part, int64_t whole) { dx[whole] += dy[part]; });
        },
};

constexpr std::array kAlongOps{&kReduceMax, &kReduceMaxGrad, &kCumsum, &kTakeAlong,
                               &kTakeAlongGrad};

}  // namespace

Runs::Runs(const Value& x, const Attrs& attrs, const int64_t* list_offsets) {
  const int64_t axis = attrs.get<int64_t>("axis");
  if (x.kind == VarKind::kRagged && axis == 1) {
    offsets = list_offsets;
    count = x.samples();
    width = x.data.row_size();
    shape = x.data.shape().with_rows(count);
    return;
  }
  const Around around(x.data.shape(), data_axis(x, axis));
  count = around.outer;
  length = around.length;
  width = around.inner;
  shape = without_axis(x.data.shape(), data_axis(x, axis));
}

Around around_taken(const KernelContext& op) {
  const int axis = data_axis(op.input(0), op.attrs().get<int64_t>("axis"));
  expect_like(op, 1, op.input(0), with_length(shape_of(op, 0), axis, shape_of(op, 1)[axis]));
  return {shape_of(op, 0), axis};
}

Family along_ops() { return kAlongOps; }

}  // namespace cleave::math
