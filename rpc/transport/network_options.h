#pragma once

#include <optional>
#include <string>

#include "rpc/wire/limits.h"

namespace cleave {

struct NetworkOptions {
  std::string listen;         // host:port, or empty to only dial
  std::string second_listen;  // as well, if it is free
  std::string token;
  std::string second_token;  // that a listener takes as well
  // Whether to use TLS. By default, everywhere but on loopback. A link has it if either end wants
  // it.
  std::optional<bool> encrypt;
  // The contents of PEM files. A listener with a certificate wants diallers to have checked it, and
  // with an authority too it wants a certificate from each. A dialler with either checks.
  std::string certificate;
  std::string key;
  std::string authority;
  Seconds dead = 30;
  // Processes of one host use it, unless either of them asks for TLS or has certificates.
  bool shared_memory = true;
  bool grpc = true;  // without it, a sanitizer can follow all threads
  int readers = 1;   // threads that read from gRPC
};

}  // namespace cleave
