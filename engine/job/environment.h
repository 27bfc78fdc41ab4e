#pragma once

#include <charconv>
#include <string>
#include <string_view>
#include <type_traits>

#include "framework/base/error.h"

namespace cleave::environment {

std::string trimmed(std::string_view text);
// Trimmed, and empty if it is not set.
std::string variable(const char* name);

// Adds a line to the file from which `cleave launch` judges a process that has ended, if there is
// one: see Roll in python/cleave/_launcher/roles.py.
void tell_launcher(std::string_view what, std::string_view role, int number);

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
