#pragma once

#include <string>
#include <string_view>

#include "framework/ir/program.h"

namespace cleave {

class OpRegistry;

// The text form: one line per declaration and op. parse_text(to_text(p)) == p.
std::string to_text(const Program& program);
// Single lines of it, with no indent or newline.
std::string to_text(const Program& program, const Op& op);
std::string to_text(const Attr& attr);

// Throws an Error with line and column. Without a registry, the result still has to be verified.
Program parse_text(std::string_view text, const OpRegistry* registry = nullptr);

}  // namespace cleave
