// Ops that rearrange elements within each sample.
#include <algorithm>
#include <array>

#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/ir/structural_ops.h"
#include "operators/math/broadcast.h"
#include "operators/math/families.h"
#include "operators/math/operands.h"

namespace cleave::math {
namespace {

// The unknown lengths that lead stay as they are, so that samples are never mixed.
void infer_reshape(ShapeContext& op) {
  const Type& type = array_input(op, 0);
  const Shape shape(op.attrs().get<Ints>("shape"));
  const int kept = leading_unknown(type.shape);
  if (shape.rank() < kept || subshape(shape, 0, kept) != subshape(type.shape, 0, kept)) {
    fail("the shape {} must begin with {}", to_string(shape),
         to_string(subshape(type.shape, 0, kept)));
  }
  if (known_shape({shape.begin() + kept, shape.end()}).elements() != type.shape.elements(kept)) {
    fail("the shape {} has another number of elements", to_string(shape));
  }
  op.add_output(with_shape(type, shape));
}

// (x) {shape} -> a view of x. In the shape, -1 is the batch and -2 another unknown length.
constexpr OpDef kReshape{
    .name = ops::kReshape,
    .traits = kLinear,
    .infer = infer_reshape,
    .gradient =
        [](GradBuilder& g) {
          const Ints shape = to_ints(g.type_of(g.input(0)).shape);
          g.add_grad(0, g.emit("reshape", {g.grad()}, {{"shape", shape}}));
        },
    .kernel =
        [](KernelContext& op) {
          const Value& x = op.input(0);
          const Shape& declared = op.output_var().type.shape;
          const int kept = leading_unknown(declared);
          Shape shape = subshape(x.data.shape(), 0, data_axis(x, kept));
          for (int axis = kept; axis < declared.rank(); ++axis) shape.push_back(declared[axis]);
          op.output() = {x.kind, x.data.reshaped(shape), x.index};
        },
};

void infer_transpose(ShapeContext& op) {
  const Type& type = array_input(op, 0);
  const auto& axes = op.attrs().get<Ints>("axes");
  if (std::ssize(axes) != type.shape.rank()) fail("needs {} axes", type.shape.rank());
  for (int axis = 0; axis < type.shape.rank(); ++axis) {
    if (std::ranges::count(axes, axis) != 1) fail("the axes must name axis {} once", axis);
    if (type.shape[axis] < 0 && axes[axis] != axis) {
      fail("axis {} has no known length, so it cannot move; matmul has transpose_b", axis);
    }
  }
  Shape shape;
  for (const int64_t axis : axes) shape.push_back(type.shape[static_cast<int>(axis)]);
  op.add_output(with_shape(type, shape));
}

template <typename T>
void transpose(KernelContext& op) {
  const Value& x = op.input(0);
  const Strides own = broadcast_strides(x.data.shape(), x.data.shape());
  Shape shape;
  Strides strides{};
  for (const int64_t axis : op.attrs().get<Ints>("axes")) {
    const int from = data_axis(x, axis);
    if (from < 0) continue;
    strides[shape.rank()] = own[from];
    shape.push_back(x.data.shape()[from]);
  }
  const Walk walk(shape, strides, {});
  const T* in = read<T>(op, 0);
  T* out = make_output<T>(op, x, shape);
  walk.for_each_run([&](int64_t at, int64_t from, int64_t /*unused*/) {
    for (int64_t i = 0; i < walk.run_length(); ++i) out[at + i] = in[from + (i * walk.step_a())];
  });
}

// (x) {axes} -> axis i of the output is axes[i] of x.
constexpr OpDef kTranspose{
    .name = "transpose",
    .traits = kLinear,
    .infer = infer_transpose,
    .gradient =
        [](GradBuilder& g) {
          const auto& axes = g.attrs().get<Ints>("axes");
          Ints inverse(axes.size());
          for (int64_t i = 0; i < std::ssize(axes); ++i) inverse[axes[i]] = i;
          g.add_grad(0, g.emit("transpose", {g.grad()}, {{"axes", inverse}}));
        },
    .kernel =
        [](KernelContext& op) {
          (op.input(0).data.dtype() == DType::kFloat32 ? transpose<float> : transpose<int64_t>)(op);
        },
};

int axis_of(const KernelContext& op) {
  return data_axis(op.input(0), op.attrs().get<int64_t>("axis"));
}

std::byte* make_bytes(KernelContext& op, const Shape& shape) {
  op.output().index = op.input(0).index;
  op.output().data.reset(op.input(0).data.dtype(), shape);
  return op.output().data.writable_bytes().data();
}

// Copies `count` places along an axis, from one tensor's place to another's.
void copy_places(std::byte* to, int64_t to_length, int64_t to_place, const Tensor& from, int axis,
                 int64_t from_place, int64_t count) {
  const Around in(from.shape(), axis);
  if (in.outer == 0) return;
  const auto place_bytes = static_cast<int64_t>(size_of(from.dtype())) * in.inner;
  copy_runs(to + (to_place * place_bytes), to_length * in.inner,
            from.bytes().data() + (from_place * place_bytes), in.length * in.inner, in.outer,
            count * in.inner, from.dtype());
}

void infer_concat(ShapeContext& op) {
  const Type& first = array_input(op, 0);
  const int axis = known_axis(op, first);
  int64_t total = 0;
  for (int i = 0; i < op.inputs(); ++i) {
    const Type& type = array_input(op, i);
    if (type.shape.rank() != first.shape.rank() || type.shape[axis] < 0 ||
        with_shape(type, with_length(type.shape, axis, first.shape[axis])) != first) {
      fail("the inputs can differ only in their length along axis {}", axis);
    }
    if (__builtin_add_overflow(total, type.shape[axis], &total)) fail("the result is too large");
  }
  op.add_output(with_shape(first, with_length(first.shape, axis, total)));
}

void concat(KernelContext& op) {
  const int axis = axis_of(op);
  const int64_t total =
      op.output_var().type.shape[static_cast<int>(op.attrs().get<int64_t>("axis"))];
  std::byte* out = make_bytes(op, with_length(shape_of(op, 0), axis, total));
  int64_t place = 0;
  for (int i = 0; i < op.inputs(); ++i) {
    const int64_t length = shape_of(op, i)[axis];
    expect_like(op, i, op.input(0), with_length(shape_of(op, 0), axis, length));
    copy_places(out, total, place, op.input(i).data, axis, 0, length);
    place += length;
  }
}

constexpr OpDef kConcat{
    .name = ops::kConcat,
    .max_inputs = kAnyNumber,
    .traits = kLinear,
    .infer = infer_concat,
    .gradient =
        [](GradBuilder& g) {
          const int64_t axis = g.attrs().get<int64_t>("axis");
          int64_t start = 0;
          for (int i = 0; i < g.inputs(); ++i) {
            const int64_t stop = start + g.type_of(g.input(i)).shape[static_cast<int>(axis)];
            const Attrs part{{"axis", axis}, {"start", start}, {"stop", stop}};
            g.add_grad(i, g.emit("slice", {g.grad()}, part));
            start = stop;
          }
        },
    .kernel = concat,
};

// The op's attributes, and the length of the axis that it takes from.
Attrs with_whole_length(const GradBuilder& g) {
  Attrs attrs = g.attrs();
  attrs.set("length", g.type_of(g.input(0)).shape[static_cast<int>(attrs.get<int64_t>("axis"))]);
  return attrs;
}

// How many places of an axis of this length a slice has.
int64_t slice_length(const Attrs& attrs, int64_t length) {
  const int64_t start = attrs.get<int64_t>("start");
  const int64_t stop = attrs.get<int64_t>("stop");
  if (start < 0 || stop <= start || stop > length) {
    fail("{}:{} is empty or outside an axis of length {}", start, stop, length);
  }
  return stop - start;
}

int64_t take_length(const Attrs& attrs, int64_t length) {
  const auto& indices = attrs.get<Ints>("indices");
  if (indices.empty()) fail("there must be at least one index");
  for (const int64_t index : indices) {
    if (index < 0 || index >= length) fail("{} is outside an axis of length {}", index, length);
  }
  return std::ssize(indices);
}

template <auto PartLength>
void infer_part(ShapeContext& op) {
  const Type& type = array_input(op, 0);
  const int axis = known_axis(op, type);
  const int64_t length = PartLength(op.attrs(), type.shape[axis]);
  op.add_output(with_shape(type, with_length(type.shape, axis, length)));
}

template <auto PartLength>
void infer_whole(ShapeContext& op) {
  const Type& type = float_input(op, 0);
  const int axis = known_axis(op, type);
  const int64_t length = op.attrs().get<int64_t>("length");
  if (PartLength(op.attrs(), length) != type.shape[axis]) fail("the part has another length");
  op.add_output(with_shape(type, with_length(type.shape, axis, length)));
}

float* make_whole(KernelContext& op) {
  const int64_t length = op.attrs().get<int64_t>("length");
  return make_zeros(op, op.input(0), with_length(shape_of(op, 0), axis_of(op), length));
}

// (x) {axis, start, stop}
constexpr OpDef kSlice{
    .name = "slice",
    .traits = kLinear,
    .infer = infer_part<slice_length>,
    .gradient =
        [](GradBuilder& g) {
          g.add_grad(0, g.emit("slice_grad", {g.grad()}, with_whole_length(g)));
        },
    .kernel =
        [](KernelContext& op) {
          const Tensor& x = op.input(0).data;
          const int axis = axis_of(op);
          const int64_t start = op.attrs().get<int64_t>("start");
          const int64_t count = op.attrs().get<int64_t>("stop") - start;
          if (axis == 0) {
            op.output() = x.slice_rows(start, count);
            return;
          }
          copy_places(make_bytes(op, with_length(x.shape(), axis, count)), count, 0, x, axis, start,
                      count);
        },
};

// (a slice's gradient) {axis, start, stop, length} -> the same among zeros.
constexpr OpDef kSliceGrad{
    .name = "slice_grad",
    .traits = kLinear,
    .infer = infer_whole<slice_length>,
    .kernel =
        [](KernelContext& op) {
          const Tensor& part = op.input(0).data;
          copy_places(reinterpret_cast<std::byte*>(make_whole(op)),
                      op.attrs().get<int64_t>("length"), op.attrs().get<int64_t>("start"), part,
                      axis_of(op), 0, part.shape()[axis_of(op)]);
        },
};

// Calls visit(position in the part, position in the whole, floats) for each place of the part. An
// int64 counts as two floats.
template <typename Visit>
void for_each_taken(const KernelContext& op, const Tensor& whole, Visit visit) {
  const Around around(whole.shape(), axis_of(op));
  const auto floats = static_cast<int64_t>(around.inner * size_of(whole.dtype()) / sizeof(float));
  vectorized([=, indices = std::span(op.attrs().get<Ints>("indices"))] {
    with_width(floats, [=](auto width) {
      int64_t at = 0;
      for (int64_t outer = 0; outer < around.outer; ++outer) {
        for (const int64_t index : indices) {
          visit(std::exchange(at, at + width), ((outer * around.length) + index) * width, width);
        }
      }
    });
  });
}

void take(KernelContext& op) {
  const Tensor& x = op.input(0).data;
  const int64_t count = std::ssize(op.attrs().get<Ints>("indices"));
  auto* to = reinterpret_cast<float*>(make_bytes(op, with_length(x.shape(), axis_of(op), count)));
  const auto* from = reinterpret_cast<const float*>(x.bytes().data());
  for_each_taken(op, x, [=](int64_t part, int64_t whole, auto width) {
    copy_row(to + part, from + whole, width);
  });
}

// (x) {axis, indices}
constexpr OpDef kTake{
    .name = "take",
    .traits = kLinear,
    .infer = infer_part<take_length>,
    .gradient =
        [](GradBuilder& g) {
          g.add_grad(0, g.emit("take_grad", {g.grad()}, with_whole_length(g)));
        },
    .kernel = take,
};

constexpr OpDef kTakeGrad{
    .name = "take_grad",
    .traits = kLinear,
    .infer = infer_whole<take_length>,
    .kernel =
        [](KernelContext& op) {
          const float* dy = read(op, 0);
          float* dx = make_whole(op);
          for_each_taken(op, op.output().data, [=](int64_t part, int64_t whole, auto width) {
            add_row(dx + whole, dy + part, width);
          });
        },
};

constexpr std::array kLayoutOps{&kReshape,   &kTranspose, &kConcat,  &kSlice,
                                &kSliceGrad, &kTake,      &kTakeGrad};

}  // namespace

Family layout_ops() { return kLayoutOps; }

}  // namespace cleave::math
