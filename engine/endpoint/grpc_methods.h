#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "engine/endpoint/service.h"

// What each method of the gRPC server does.
namespace cleave::endpoint {

struct GrpcMethod {
  // From the request's message to the reply's. May throw.
  std::function<std::string(std::string_view message, Clock::time_point arrived)> answer;
  bool is_for_a_worker = false;
  bool needs_message = true;
};

// It has no `answer` if there is no such method. Throws if the token is wrong.
GrpcMethod find_method(Service& service, std::string_view name, std::string_view authorization);

}  // namespace cleave::endpoint
