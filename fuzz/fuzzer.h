#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "framework/base/error.h"
#include "framework/ir/format.h"

// Each target defines this. It may refuse its input with an Error, and must do nothing worse.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace cleave {

inline std::string_view as_text(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

inline void require(bool holds, std::string_view claim) {
  if (holds) return;
  fmt::print(stderr, "it is not true that {}\n", claim);
  std::abort();
}

// False if the call throws an Error.
template <typename Call>
bool accepts(const Call& call) {
  try {
    call();
    return true;
  } catch (const Error& error) {
    const std::string_view message = error.what();
    require(utf8_prefix(message) == message.size(), "a message is UTF-8, which Python needs");
    return false;
  }
}

}  // namespace cleave
