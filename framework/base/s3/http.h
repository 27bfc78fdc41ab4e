#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <string>
#include <string_view>

#include "framework/base/s3/settings.h"

namespace cleave::s3 {

using Fields = std::map<std::string, std::string>;

struct Request {
  std::string method = "GET";
  std::string key;  // empty for the bucket itself
  Fields query;
  Fields headers;
  std::string_view body;
};

struct Reply {
  int status = 0;  // 0 if no whole reply came
  Fields headers;  // by their names in lower case
  std::string body;
  // With no status: why, and whether that may pass.
  std::string failure;
  bool is_transient = false;

  [[nodiscard]] std::string header(const std::string& name) const;
};

// Signs and sends a request once, on a connection that is kept for later ones. It gives up when no
// byte has moved for `stall_seconds`. `poll` is called at least once a second, and may throw.
Reply exchange(const Settings& settings, const Keys& keys, const std::string& bucket,
               const Request& request, double stall_seconds, absl::FunctionRef<void()> poll);

}  // namespace cleave::s3
