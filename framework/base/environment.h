#pragma once

#include <absl/strings/ascii.h>

#include <charconv>
#include <cstdlib>
#include <string>
#include <type_traits>

#include "framework/base/error.h"

namespace cleave::environment {

// Trimmed, and empty if it is not set.
inline std::string variable(const char* name) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): Cleave never sets one.
  const char* value = std::getenv(name);
  return value == nullptr ? "" : std::string(absl::StripAsciiWhitespace(value));
}

// Leaves the number alone if the variable is not set.
template <typename Number>
void read_number(const char* name, Number& number) {
  const std::string text = variable(name);
  if (text.empty()) return;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) {
    fail("{} must be a {}number, not '{}'", name, std::is_integral_v<Number> ? "whole " : "", text);
  }
}

}  // namespace cleave::environment
