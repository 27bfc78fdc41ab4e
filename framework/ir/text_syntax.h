#pragma once

#include <array>
#include <string_view>

// The words that the printer and the parser of the text form share.
namespace cleave::syntax {

// In the order of Role.
inline constexpr std::array<std::string_view, 4> kRoles{"temporary", "input", "parameter", "state"};

// A name made only of these needs no quotes.
constexpr bool is_word_char(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
         std::string_view("_.@/+-").find(c) != std::string_view::npos;
}

constexpr bool is_control(char c) { return static_cast<unsigned char>(c) < ' ' || c == '\x7f'; }

}  // namespace cleave::syntax
