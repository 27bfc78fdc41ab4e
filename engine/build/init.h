#pragma once

#include <cstdint>
#include <utility>

#include "framework/ir/attrs.h"
#include "framework/runtime/tensor.h"

namespace cleave {

// How a parameter or a table starts: a number, an array, or one of the functions in `init`.
class Initializer {
 public:
  // The fans of a weight whose sum its variance is 2 over.
  enum class Fans : uint8_t { kNone, kIn, kInAndOut };

  // NOLINTBEGIN(google-explicit-constructor): a number or an array is an initializer.
  Initializer(double value) : Initializer("constant", {value}) {}
  Initializer(Tensor values) : name_("values"), values_(std::move(values)) {}
  // NOLINTEND(google-explicit-constructor)
  // With fans, the one argument is a gain.
  Initializer(std::string name, Reals args, Fans fans = Fans::kNone);

  // The attributes `init` and `init_args` of a variable of this type.
  [[nodiscard]] Attrs attrs_for(const Type& type) const;

 private:
  std::string name_;
  Reals args_;
  Fans fans_ = Fans::kNone;
  Tensor values_;
};

namespace init {

Initializer constant(double value);
Initializer normal(double mean = 0, double deviation = 1);
Initializer uniform(double low = 0, double high = 1);

// A weight is [fan_in, fan_out]: the last axis is the fan-out, and the others are the fan-in.
// Xavier's variance is gain^2 * 2 / (fan_in + fan_out), and He's is 2 / fan_in.
Initializer xavier_normal(double gain = 1);
Initializer xavier_uniform(double gain = 1);
Initializer he_normal();
Initializer he_uniform();

}  // namespace init
}  // namespace cleave
