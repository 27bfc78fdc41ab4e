#include "engine/build/init.h"

#include <cmath>

#include "framework/base/error.h"

namespace cleave {
namespace {

using Fans = Initializer::Fans;

void check_numbers(const Reals& numbers) {
  for (const double number : numbers) {
    if (!fits_float32(number)) {
      fail("an initializer needs finite float32 numbers, got {}", number);
    }
  }
}

Attrs init_attrs(const std::string& name, Reals args) {
  check_numbers(args);
  Attrs attrs{{"init", name}};
  attrs.set("init_args", std::move(args));
  return attrs;
}

Attrs from_values(const Tensor& values, const Type& type) {
  if (!type.shape.is_static()) {
    fail(
        "without num_rows, a table starts from a number or an initializer; put rows in with "
        "Trainer.write");
  }
  if (values.shape() != type.shape) {
    fail("expected initial values of shape {}, got {}", to_string(type.shape),
         to_string(values.shape()));
  }
  const auto elements = values.read<float>();
  return init_attrs("values", Reals(elements.begin(), elements.end()));
}

Attrs from_fans(const std::string& name, Fans fans, double gain, const Shape& shape) {
  if (shape.rank() < 2 || !shape.is_static()) {
    fail("Xavier's and He's initializers need two or more axes of known length, got {}",
         to_string(shape));
  }
  const auto fan_out = static_cast<double>(shape.back());
  const double fan_in = static_cast<double>(shape.elements()) / fan_out;
  const double variance = 2 / (fans == Fans::kInAndOut ? fan_in + fan_out : fan_in);
  if (name == "normal") return init_attrs(name, {0, gain * std::sqrt(variance)});
  const double bound = gain * std::sqrt(3 * variance);
  return init_attrs(name, {-bound, bound});
}

}  // namespace

Initializer::Initializer(std::string name, Reals args, Fans fans)
    : name_(std::move(name)), args_(std::move(args)), fans_(fans) {
  check_numbers(args_);
}

Attrs Initializer::attrs_for(const Type& type) const {
  if (name_ == "values") return from_values(values_, type);
  if (fans_ == Fans::kNone) return init_attrs(name_, args_);
  return from_fans(name_, fans_, args_.at(0), type.shape);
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
  return {"normal", {mean, not_negative("deviation", deviation)}};
}

Initializer uniform(double low, double high) {
  if (low > high) fail("uniform: low is {}, which is above high, {}", low, high);
  return {"uniform", {low, high}};
}

Initializer xavier_normal(double gain) {
  return {"normal", {not_negative("gain", gain)}, Fans::kInAndOut};
}

Initializer xavier_uniform(double gain) {
  return {"uniform", {not_negative("gain", gain)}, Fans::kInAndOut};
}

Initializer he_normal() { return {"normal", {1}, Fans::kIn}; }
Initializer he_uniform() { return {"uniform", {1}, Fans::kIn}; }

}  // namespace init
}  // namespace cleave
