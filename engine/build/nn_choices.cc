// The part of nn.h that chooses among elements: by a condition, by size, or by place.
#include <algorithm>
#include <cmath>

#include "engine/build/nn_support.h"
#include "framework/ir/structural_ops.h"
#include "operators/math/broadcast.h"

namespace cleave::nn {

using detail::compose;
using detail::op;
using detail::to_axis;

namespace {

bool is_zero(const Operand& operand) {
  return std::visit(
      []<typename T>(const T& value) {
        if constexpr (std::is_arithmetic_v<T>) return value == 0;
        return false;
      },
      operand.value());
}

bool is_integer(const Operand& operand) {
  const auto* variable = std::get_if<Variable>(&operand.value());
  return variable != nullptr && variable->type().dtype == DType::kInt64;
}

Variable greatest_along(Variable x, const ExtremeOptions& options) {
  const int rank = x.shape().rank();
  Ints axes = options.axes;
  for (int64_t& axis : axes) axis = to_axis(axis, rank);
  std::ranges::sort(axes, std::greater());
  if (axes.empty() || std::ranges::adjacent_find(axes) != axes.end())
    fail("give each axis once, and at least one");
  if (x.shape()[static_cast<int>(axes.back())] == kBatch)
    fail("the greatest and the least are within a sample, and not over the batch");
  for (const int64_t axis : axes) {
    x = op("reduce_max", {x}, {{"axis", axis}});
    if (options.keepdims) x = expand_dims(x, axis);
  }
  return x;
}

Variable whole_power(const Variable& x, int64_t exponent) {
  if (exponent == 1) return x;
  const Variable even = square(whole_power(x, exponent / 2));
  return exponent % 2 == 0 ? even : even * x;
}

}  // namespace

Variable detail::named(const Variable& x, Name name) {
  return name.empty() ? x : identity(x, name);
}

Variable detail::broadcast_to(const Variable& x, const Variable& like) {
  if (math::broadcast(x.shape(), like.shape()) == x.shape()) return x;
  return x * cast(ones_like(like), x.type().dtype);
}

Variable power(const Variable& x, double exponent, Name name) {
  return compose("power", {x}, [&] {
    if (!std::isfinite(exponent)) fail("the exponent must be finite, got {}", exponent);
    if (exponent < 0) return divide(1, power(x, -exponent), name);
    if (exponent == 0) return ones_like(x, name);
    if (exponent == 0.5) return sqrt(x, name);
    if (exponent == std::floor(exponent) && exponent <= 0x1p31)
      return detail::named(whole_power(x, static_cast<int64_t>(exponent)), name);
    const Variable zero = equal(x, 0);
    return where(zero, 0, exp(log(x + zero) * exponent), name);
  });
}

Variable where(const Variable& condition, const Operand& a, const Operand& b, Name name) {
  return compose("where", {condition}, [&] {
    const Variable holds =
        condition.type().dtype == DType::kFloat32 ? condition : not_equal(condition, 0);
    if (is_integer(a) || is_integer(b)) {
      const Variable first = cast(not_equal(holds, 0), DType::kInt64);
      return add(first * a, (1 - first) * b, name);
    }
    const auto part = [&](const Operand& x, const Variable& mask, Name own = {}) {
      return op("mask", {detail::to_variable(x, holds), mask}, {}, own);
    };
    if (is_zero(b)) return part(a, holds, name);
    if (is_zero(a)) return part(b, equal(holds, 0), name);
    return add(part(a, holds), part(b, equal(holds, 0)), name);
  });
}

Variable clip(const Variable& x, std::optional<double> low, std::optional<double> high, Name name) {
  return compose("clip", {x}, [&] {
    if (low && high && *low > *high) fail("low, {}, is above high, {}", *low, *high);
    Variable clipped = x;
    const auto apply = [&](double bound, auto of_floats, auto passes) {
      if (std::isinf(bound)) return;
      const auto whole = static_cast<int64_t>(std::clamp(bound, -0x1p63, 0x1.FFFFFFFFFFFFFp62));
      clipped = x.type().dtype == DType::kFloat32
                    ? of_floats(clipped, bound, {})
                    : where(passes(clipped, whole, {}), whole, clipped);
    };
    if (low) apply(*low, maximum, less);
    if (high) apply(*high, minimum, greater);
    return detail::named(clipped, name);
  });
}

Variable max(const Variable& x, const ExtremeOptions& options) {
  return compose("max", {x},
                 [&] { return detail::named(greatest_along(x, options), options.name); });
}

Variable min(const Variable& x, const ExtremeOptions& options) {
  return compose("min", {x},
                 [&] { return multiply(greatest_along(-x, options), -1, options.name); });
}

Variable cumsum(const Variable& x, int64_t axis, Name name) {
  return compose("cumsum", {x}, [&] {
    return op("cumsum", {x}, {{"axis", int64_t{to_axis(axis, x.shape().rank())}}}, name);
  });
}

Variable gather(const Variable& x, int64_t axis, const Variable& indices, Name name) {
  return compose("gather", {x, indices}, [&] {
    const int own = to_axis(axis, x.shape().rank());
    if (indices.shape().rank() != x.shape().rank())
      fail("the indices need as many axes as the value");
    const Variable whole = detail::broadcast_to(x, slice(indices, own, 0, 1));
    return op("take_along", {whole, detail::broadcast_to(indices, slice(x, own, 0, 1))},
              {{"axis", int64_t{own}}}, name);
  });
}

Variable stack(const std::vector<Variable>& parts, int64_t axis, Name name) {
  return compose("stack", parts, [&] {
    std::vector<Variable> expanded;
    expanded.reserve(parts.size());
    for (const Variable& part : parts) expanded.push_back(expand_dims(part, axis));
    return concat(expanded, axis, name);
  });
}

std::vector<Variable> split(const Variable& x, const std::variant<int64_t, Ints>& sizes,
                            int64_t axis, Name name) {
  std::vector<Variable> parts;
  compose("split", {x}, [&] {
    const int64_t length = x.shape()[to_axis(axis, x.shape().rank())];
    if (length < 0) fail("axis {} must have a known length", axis);
    const auto* count = std::get_if<int64_t>(&sizes);
    if (count != nullptr && (*count < 1 || length % *count != 0))
      fail("a length of {} has no {} equal parts", length, *count);
    int64_t start = 0;
    for (const int64_t size :
         count != nullptr ? Ints(*count, length / *count) : std::get<Ints>(sizes)) {
      if (size < 1 || size > length - start)
        fail("the sizes must be above 0, and add up to {}", length);
      const std::string own = name.empty() ? "" : fmt::format("{}.{}", name, parts.size());
      parts.push_back(slice(x, axis, start, start + size, own));
      start += size;
    }
    if (start != length) fail("the sizes must be above 0, and add up to {}", length);
    return x;
  });
  return parts;
}

Variable if_training(const Variable& training, const Variable& otherwise, Name name) {
  return op(ops::kIfTraining, {training, otherwise}, {}, name);
}

}  // namespace cleave::nn
