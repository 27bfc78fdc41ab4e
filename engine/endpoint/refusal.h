#pragma once

#include <cstdint>
#include <string>

#include "framework/base/error.h"

namespace cleave::endpoint {

// How a request ends, by HTTP's numbers.
enum class Status : uint16_t {
  kOk = 200,
  kBadRequest = 400,
  kUnauthorized = 401,
  kNotFound = 404,
  kWrongMethod = 405,
  kTooSlow = 408,
  kTooLarge = 413,
  kCompressed = 415,
  kHeadersTooLarge = 431,
  kFailed = 500,
  kUnavailable = 503,
};

class Refusal : public Error {
 public:
  Refusal(Status status, const std::string& message) : Error(message), status(status) {}

  Status status;
};

template <typename... Args>
[[noreturn]] void refuse(Status status, fmt::format_string<Args...> format, Args&&... args) {
  throw Refusal(status, fmt::format(format, std::forward<Args>(args)...));
}

// What a client is told of the exception that is being handled. A BadLine is the request's fault.
Refusal current_refusal();

}  // namespace cleave::endpoint
