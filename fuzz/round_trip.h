#pragma once

#include <string>

#include "framework/ir/binary.h"
#include "framework/ir/text.h"
#include "fuzz/fuzzer.h"

namespace cleave {

// Compares texts, because a NaN in an attribute equals nothing.
inline void require_round_trips(const Program& program) {
  const std::string text = to_text(program);
  require(to_text(parse_text(text)) == text, "the text form gives the program back");
  require(to_text(parse_binary(to_binary(program))) == text, "the binary form gives it back");
}

}  // namespace cleave
