#pragma once

#include "framework/base/error.h"
#include "framework/ir/op_def.h"
#include "framework/ir/program.h"

namespace cleave {

// The verifier's complaint about one variable or op, by which a parser can tell its line.
class Malformed : public Error {
 public:
  struct Part {
    std::optional<size_t> block;  // none for a variable
    size_t position = 0;          // among that block's ops, or among the variables
  };

  Malformed(const std::string& message, Part part) : Error(message), part_(part) {}

  [[nodiscard]] Part part() const { return part_; }

 private:
  Part part_;
};

// Throws an Error that names the variable, or the block and op, if the program is malformed.
// A program that passes can be compiled and run without undefined behaviour.
void verify(const Program& program, const OpRegistry& registry);

}  // namespace cleave
