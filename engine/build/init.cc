#include "engine/build/init.h"

#include <cmath>
#include <limits>

#include "framework/base/error.h"

namespace cleave {
namespace {

using Kind = Initializer::Kind;

void check_numbers(const Reals& numbers) {
  for (const double number : numbers) {
    if (std::isnan(number) || std::abs(number) > std::numeric_limits<float>::max()) {
      fail("an initializer needs finite float32 numbers, got {}", number);
    }
  }
}

Attrs init_attrs(const char* name, Reals args) {
  check_numbers(args);
  Attrs attrs{{"init", name}};
  attrs.set("init_args", std::move(args));
  return attrs;
}

Attrs from_values(const Tensor& values, const Type& type) {
  if (type.kind == VarKind::kTable) {
    fail("a table starts from a number or an initializer; put rows in with Trainer.write");
  }
  if (values.shape() != type.shape) {
    fail("expected initial values of shape {}, got {}", to_string(type.shape),
         to_string(values.shape()));
  }
  const auto elements = values.read<float>();
  return init_attrs("values", Reals(elements.begin(), elements.end()));
}

Attrs from_fans(Kind kind, double gain, const Shape& shape) {
  if (shape.rank() < 2 || !shape.is_static()) {
    fail("Xavier's and He's initializers need two or more axes of known length, got {}",
         to_string(shape));
  }
  const auto fan_out = static_cast<double>(shape.back());
  const double fan_in = static_cast<double>(shape.elements()) / fan_out;
  const bool xavier = kind == Kind::kXavierNormal || kind == Kind::kXavierUniform;
  const double variance = 2 / (xavier ? fan_in + fan_out : fan_in);
  if (kind == Kind::kXavierNormal || kind == Kind::kHeNormal) {
    return init_attrs("normal", {0, gain * std::sqrt(variance)});
  }
  const double bound = gain * std::sqrt(3 * variance);
  return init_attrs("uniform", {-bound, bound});
}

}  // namespace

Initializer::Initializer(Kind kind, Reals args) : kind_(kind), args_(std::move(args)) {
  check_numbers(args_);
}

Attrs Initializer::attrs_for(const Type& type) const {
  switch (kind_) {
    case Kind::kConstant:
      return init_attrs("constant", args_);
    case Kind::kNormal:
      return init_attrs("normal", args_);
    case Kind::kUniform:
      return init_attrs("uniform", args_);
    case Kind::kValues:
      return from_values(values_, type);
    default:
      return from_fans(kind_, args_.at(0), type.shape);
  }
}

namespace init {
namespace {

double not_negative(const char* what, double value) {
  if (value < 0) fail("an initializer's {} cannot be negative, got {}", what, value);
  return value;
}

}  // namespace

Initializer constant(double value) { return value; }

Initializer normal(double mean, double deviation) {
  return {Kind::kNormal, {mean, not_negative("deviation", deviation)}};
}

Initializer uniform(double low, double high) {
  if (low > high) fail("uniform: low is {}, which is above high, {}", low, high);
  return {Kind::kUniform, {low, high}};
}

Initializer xavier_normal(double gain) {
  return {Kind::kXavierNormal, {not_negative("gain", gain)}};
}

Initializer xavier_uniform(double gain) {
  return {Kind::kXavierUniform, {not_negative("gain", gain)}};
}

Initializer he_normal() { return {Kind::kHeNormal, {1}}; }
Initializer he_uniform() { return {Kind::kHeUniform, {1}}; }

}  // namespace init
}  // namespace cleave
