#pragma once

#include <filesystem>
#include <string_view>

#include "framework/ir/program.h"

namespace cleave {

class OpRegistry;

// Reads the text or the binary form. Without a registry, the result still has to be verified.
Program parse_program(std::string_view bytes, const OpRegistry* registry = nullptr);

// Writes the binary form, or the text if the name ends in ".txt". It replaces a file atomically.
void save_program(const Program& program, const std::filesystem::path& path);
// Reads a file of either form, whatever its name, as parse_program does.
Program load_program(const std::filesystem::path& path, const OpRegistry* registry = nullptr);

}  // namespace cleave
