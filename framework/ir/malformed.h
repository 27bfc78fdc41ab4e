#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "framework/base/error.h"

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

}  // namespace cleave
