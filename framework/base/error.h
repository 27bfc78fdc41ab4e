#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <stdexcept>
#include <utility>

namespace cleave {

// Everything that Cleave throws. The message names the cause and is meant for the user.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A gradient, or a value on the way to it, is NaN or infinite.
class NotFinite : public Error {
 public:
  using Error::Error;

  int64_t sample = -1;  // its place in the batch, if that is known
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace cleave
