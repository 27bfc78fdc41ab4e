#pragma once

#include <memory>
#include <optional>
#include <string>

#include "rpc/transport/real_network.h"

namespace cleave {

struct GrpcOptions {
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
};

// One gRPC stream for each link. Throws if it cannot listen. Its destructor first delivers what
// closed links still owe, for two seconds at most.
std::unique_ptr<RealNetwork> make_grpc_network(const GrpcOptions& options);

}  // namespace cleave
