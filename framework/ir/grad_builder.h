#pragma once

#include <string>
#include <string_view>

#include "framework/ir/program.h"

namespace cleave {

// What a gradient rule sees: one forward op, its outputs' gradients, and a way to emit more ops.
// A gradient has its variable's type, except that a lookup gives sparse rows.
// A rule is called only if some output has a gradient. Ops whose results nobody reads are dropped.
class GradBuilder {
 public:
  virtual ~GradBuilder() = default;

  [[nodiscard]] virtual const Op& op() const = 0;
  [[nodiscard]] virtual Type type_of(std::string_view name) const = 0;
  // The gradient of an output; empty if it has none.
  [[nodiscard]] virtual std::string grad(int output) const = 0;
  // Appends an op with one output, and returns that output's name.
  virtual std::string emit(std::string_view type, Names inputs, Attrs attrs) = 0;
  // Adds to an input's gradient. Ignored for an input that needs none.
  virtual void add_grad(int input, std::string name) = 0;

  [[nodiscard]] int inputs() const { return static_cast<int>(op().inputs.size()); }
  [[nodiscard]] const std::string& input(int i) const { return op().inputs.at(i); }
  [[nodiscard]] const std::string& output(int i = 0) const { return op().outputs.at(i); }
  [[nodiscard]] const Attrs& attrs() const { return op().attrs; }
  [[nodiscard]] std::string grad() const { return grad(0); }
  std::string emit(std::string_view type, Names inputs) {
    return emit(type, std::move(inputs), {});
  }
};

}  // namespace cleave
