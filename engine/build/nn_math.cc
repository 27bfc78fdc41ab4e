// The part of nn.h on elements and shapes.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "engine/build/nn_support.h"
#include "framework/ir/structural_ops.h"

namespace cleave::nn {
namespace detail {

Variable op(std::string_view type, const std::vector<Variable>& inputs, Attrs attrs, Name name) {
  return inputs.front().builder().op(type, inputs, std::move(attrs), name);
}

Variable compose(std::string_view function, const std::vector<Variable>& arguments,
                 const std::function<Variable()>& build) {
  if (arguments.empty()) fail("{}: needs at least one variable", function);
  try {
    return arguments.front().builder().atomically(build);
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with(fmt::format("{}(", function))) throw;
    Names described;
    for (const Variable& x : arguments) described.push_back(x.name() + ": " + to_string(x.type()));
    fail("{}({}): {}", function, fmt::join(described, ", "), error.what());
  }
}

Variable as_float(const Variable& x) { return cast(x, DType::kFloat32); }

Variable shaped(const Variable& x, const Shape& shape) {
  return x.shape() == shape ? x : op("reshape", {x}, {{"shape", math::to_ints(shape)}});
}

int to_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail("there is no axis {}", axis);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Variable aligned_weight(const Variable& weight, const Variable& x) {
  Shape shape = weight.shape();
  const bool per_sample = shape == Shape{kBatch} || shape == Shape{kBatch, 1};
  if (per_sample) shape = {kBatch};
  while (shape.has_batch() && shape.rank() < x.shape().rank()) shape.push_back(1);
  return shaped(as_float(weight), shape);
}

}  // namespace detail

using detail::compose;
using detail::op;
using detail::to_axis;
using detail::to_variable;

namespace {

const Variable* variable_of(const Operand& operand) {
  return std::get_if<Variable>(&operand.value());
}

double real_of(const Operand& number) {
  const auto* integer = std::get_if<int64_t>(&number.value());
  return integer != nullptr ? static_cast<double>(*integer) : std::get<double>(number.value());
}

Variable binary(std::string_view type, const Operand& a, const Operand& b, Name name) {
  const Variable* beside = variable_of(a) != nullptr ? variable_of(a) : variable_of(b);
  if (beside == nullptr) fail("{}: one of the two must be a variable", type);
  return compose(type, {*beside}, [&] {
    return op(type, {to_variable(a, *beside), to_variable(b, *beside)}, {}, name);
  });
}

// Adds the op that `attrs_for` describes, given the axis and its length.
Variable along(std::string_view type, const Variable& x, int64_t axis, Name name,
               const std::function<Attrs(int64_t length)>& attrs_for) {
  return compose(type, {x}, [&] {
    const int own = to_axis(axis, x.shape().rank());
    Attrs attrs = attrs_for(std::max<int64_t>(x.shape()[own], 0));
    attrs.set("axis", int64_t{own});
    return op(type, {x}, attrs, name);
  });
}

int64_t from_start(int64_t place, int64_t length) {
  return place < 0 && place >= -length ? place + length : place;
}

}  // namespace

Variable detail::to_variable(const Operand& operand, const Variable& beside) {
  if (const Variable* variable = variable_of(operand)) return *variable;
  const auto* integer = std::get_if<int64_t>(&operand.value());
  if (beside.type().dtype == DType::kInt64 && integer != nullptr) {
    return constant(beside.builder(), Tensor::scalar(*integer));
  }
  return beside.builder().op(ops::kFill, {}, {{"shape", Ints{}}, {"value", real_of(operand)}});
}

Variable constant(Builder builder, const Tensor& value, Name name) {
  Attrs attrs{{"shape", math::to_ints(value.shape())}};
  if (value.dtype() == DType::kInt64) {
    attrs.set("integers", Ints(value.read<int64_t>().begin(), value.read<int64_t>().end()));
  } else {
    attrs.set("values", Reals(value.read<float>().begin(), value.read<float>().end()));
  }
  return builder.op("constant", {}, attrs, name);
}

Variable cast(const Variable& x, DType dtype, Name name) {
  if (x.type().dtype == dtype) return name.empty() ? x : identity(x, name);
  if (dtype != DType::kFloat32 && dtype != DType::kInt64) {
    fail("cast: the dtype must be float32 or int64, got {}", to_string(dtype));
  }
  return op(dtype == DType::kInt64 ? "to_int" : "to_float", {x}, {}, name);
}

Variable identity(const Variable& x, Name name) { return op(ops::kIdentity, {x}, {}, name); }
Variable stop_gradient(const Variable& x, Name name) { return op("stop_gradient", {x}, {}, name); }
Variable ones_like(const Variable& x, Name name) { return op("ones_like", {x}, {}, name); }
Variable relu(const Variable& x, Name name) { return op("relu", {x}, {}, name); }
Variable gelu(const Variable& x, Name name) { return op("gelu", {x}, {}, name); }
Variable sigmoid(const Variable& x, Name name) { return op("sigmoid", {x}, {}, name); }
Variable tanh(const Variable& x, Name name) { return op("tanh", {x}, {}, name); }
Variable softplus(const Variable& x, Name name) { return op("softplus", {x}, {}, name); }
Variable exp(const Variable& x, Name name) { return op("exp", {x}, {}, name); }
Variable log(const Variable& x, Name name) { return op("log", {x}, {}, name); }
Variable log1p(const Variable& x, Name name) { return op("log1p", {x}, {}, name); }
Variable sqrt(const Variable& x, Name name) { return op("sqrt", {x}, {}, name); }
Variable square(const Variable& x, Name name) { return op("square", {x}, {}, name); }
Variable abs(const Variable& x, Name name) { return op("abs", {x}, {}, name); }

Variable add(const Operand& a, const Operand& b, Name name) { return binary("add", a, b, name); }

Variable subtract(const Operand& a, const Operand& b, Name name) {
  return binary("subtract", a, b, name);
}

Variable multiply(const Operand& a, const Operand& b, Name name) {
  const bool number_first = variable_of(a) == nullptr;
  const Variable* x = variable_of(number_first ? b : a);
  const Operand& other = number_first ? a : b;
  if (x != nullptr && variable_of(other) == nullptr && x->type().dtype == DType::kFloat32) {
    return op("scale", {*x}, {{"factor", real_of(other)}}, name);
  }
  return binary("multiply", a, b, name);
}

Variable divide(const Operand& a, const Operand& b, Name name) {
  return binary("divide", a, b, name);
}

Variable maximum(const Operand& a, const Operand& b, Name name) {
  return binary("maximum", a, b, name);
}

Variable minimum(const Operand& a, const Operand& b, Name name) {
  return binary("minimum", a, b, name);
}

Variable equal(const Operand& a, const Operand& b, Name name) {
  return binary("equal", a, b, name);
}

Variable not_equal(const Operand& a, const Operand& b, Name name) {
  return binary("not_equal", a, b, name);
}

Variable greater(const Operand& a, const Operand& b, Name name) {
  return binary("greater", a, b, name);
}

Variable less(const Operand& a, const Operand& b, Name name) { return greater(b, a, name); }

Variable reshape(const Variable& x, const Ints& shape, Name name) {
  return compose("reshape", {x}, [&] {
    const Shape old = x.shape();
    const int kept = math::leading_unknown(old);
    Ints lengths = shape;
    const auto rest = lengths.begin() + std::min<int64_t>(kept, std::ssize(lengths));
    for (auto at = lengths.begin(); at != rest && *at < 0; ++at) {
      *at = old[static_cast<int>(at - lengths.begin())];
    }
    if (const auto open = std::find(rest, lengths.end(), -1); open != lengths.end()) {
      *open = 1;
      const int64_t others = math::known_shape({rest, lengths.end()}).elements();
      *open = std::max<int64_t>(old.elements(kept) / others, 1);
    }
    return op("reshape", {x}, {{"shape", lengths}}, name);
  });
}

Variable flatten(const Variable& x, Name name) {
  return compose("flatten", {x}, [&] {
    const Shape shape = x.shape();
    if (shape.rank() == 0) fail("a scalar has no axis to keep");
    Ints lengths(shape.begin(), shape.begin() + std::max(math::leading_unknown(shape), 1));
    lengths.push_back(-1);
    return reshape(x, lengths, name);
  });
}

Variable expand_dims(const Variable& x, int64_t axis, Name name) {
  return compose("expand_dims", {x}, [&] {
    Ints lengths = math::to_ints(x.shape());
    lengths.insert(lengths.begin() + to_axis(axis, x.shape().rank() + 1), 1);
    return op("reshape", {x}, {{"shape", lengths}}, name);
  });
}

Variable transpose(const Variable& x, const std::optional<Ints>& axes, Name name) {
  return compose("transpose", {x}, [&] {
    const int rank = x.shape().rank();
    Ints order(rank);
    std::iota(order.begin(), order.end(), 0);
    if (axes) {
      order = *axes;
      for (int64_t& axis : order) axis = to_axis(axis, rank);
    } else if (rank >= 2) {
      std::swap(order[rank - 2], order[rank - 1]);
    }
    return op("transpose", {x}, {{"axes", order}}, name);
  });
}

Variable concat(const std::vector<Variable>& parts, int64_t axis, Name name) {
  return compose("concat", parts, [&] {
    const int64_t own = to_axis(axis, parts.front().shape().rank());
    return op(ops::kConcat, parts, {{"axis", own}}, name);
  });
}

Variable slice(const Variable& x, int64_t axis, int64_t start, std::optional<int64_t> stop,
               Name name) {
  return along("slice", x, axis, name, [&](int64_t length) {
    return Attrs{{"start", from_start(start, length)},
                 {"stop", from_start(stop.value_or(length), length)}};
  });
}

Variable take(const Variable& x, int64_t axis, const Ints& indices, Name name) {
  return along("take", x, axis, name, [&](int64_t length) {
    Ints places = indices;
    for (int64_t& place : places) place = from_start(place, length);
    return Attrs{{"indices", places}};
  });
}

}  // namespace cleave::nn

namespace cleave {

Variable operator+(const Operand& a, const Operand& b) { return nn::add(a, b); }
Variable operator-(const Operand& a, const Operand& b) { return nn::subtract(a, b); }
Variable operator*(const Operand& a, const Operand& b) { return nn::multiply(a, b); }
Variable operator/(const Operand& a, const Operand& b) { return nn::divide(a, b); }
Variable operator-(const Variable& x) { return nn::multiply(x, -1); }

}  // namespace cleave
