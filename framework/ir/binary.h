#pragma once

#include <string>
#include <string_view>

#include "framework/ir/program.h"

namespace cleave {

// The protobuf form (program.proto). Equal programs built in the same order give the same bytes.
std::string to_binary(const Program& program);
// The result still has to be verified.
Program parse_binary(std::string_view bytes);
// Whether the bytes start as that form does.
bool is_binary_program(std::string_view bytes);

}  // namespace cleave
