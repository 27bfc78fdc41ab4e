#pragma once

#include <cstdint>
#include <utility>

#include "framework/ir/attrs.h"
#include "framework/runtime/tensor.h"

namespace cleave {

// How a parameter or a table starts: a number, an array, or one of the functions in `init`.
class Initializer {
 public:
  enum class Kind : uint8_t {
    kConstant,
    kValues,
    kNormal,
    kUniform,
    kXavierNormal,
    kXavierUniform,
    kHeNormal,
    kHeUniform,
  };

  // NOLINTBEGIN(google-explicit-constructor): a number or an array is an initializer.
  Initializer(double value) : Initializer(Kind::kConstant, {value}) {}
  Initializer(Tensor values) : kind_(Kind::kValues), values_(std::move(values)) {}
  // NOLINTEND(google-explicit-constructor)
  Initializer(Kind kind, Reals args);

  // The attributes `init` and `init_args` of a variable of this type.
  [[nodiscard]] Attrs attrs_for(const Type& type) const;

 private:
  Kind kind_;
  Reals args_;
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
