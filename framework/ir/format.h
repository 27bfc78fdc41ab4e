#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "framework/ir/program.h"

// What the text and the binary form of a program have in common. See docs/program-format.md.
namespace cleave {

inline constexpr int64_t kProgramFormat = 1;

inline constexpr size_t kMaxProgramBytes = size_t{1} << 30U;
// Variables, blocks, ops, operands, attributes and strings together.
inline constexpr size_t kMaxProgramParts = size_t{1} << 24U;
inline constexpr size_t kMaxAttributes = 256;  // of one program, variable or op
inline constexpr size_t kMaxNameBytes = 1024;

// These throw if this version of Cleave cannot read such a program.
void check_program_format(int64_t version);
void check_program_bytes(size_t bytes);
void check_program_parts(size_t parts);
void check_attribute_count(size_t attributes);

// The length of the longest start of `bytes` that is UTF-8.
size_t utf8_prefix(std::string_view bytes);

// A stored program, with the types that its ops give today. It need not be well formed.
Program upgraded(Program stored);

}  // namespace cleave
