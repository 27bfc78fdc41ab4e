#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "engine/endpoint/service.h"

// What each path of the HTTP server does.
namespace cleave::endpoint {

// Where the JSON ends and binary tensors begin, in a request or a reply.
inline constexpr const char* kJsonBytesHeader = "Inference-Header-Content-Length";

// Absent headers are empty.
struct HttpHead {
  std::string_view method;
  std::string_view target;
  std::string_view authorization;
  std::string_view content_encoding;
  std::string_view json_bytes;
};

struct HttpReply {
  std::string body;
  Status status = Status::kOk;
  const char* content_type = "application/json";
  std::optional<size_t> json_bytes;
};

struct HttpRoute {
  // May throw.
  std::function<HttpReply(std::string_view body, Clock::time_point arrived)> answer;
  bool is_for_a_worker = false;
};

// Throws if the head alone is a reason to refuse.
HttpRoute find_route(Service& service, const HttpHead& head);
HttpReply reply_of(const Refusal& refusal);

}  // namespace cleave::endpoint
