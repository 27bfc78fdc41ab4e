#pragma once

#include <memory>
#include <string>

#include "rpc/transport/real_network.h"

namespace cleave {

struct GrpcOptions {
  std::string listen;  // host:port, or empty to only dial
  std::string token;
  // The contents of PEM files. A listener with a certificate speaks TLS, and with an authority too
  // it wants a certificate from each peer. A dialler with either speaks TLS.
  std::string certificate;
  std::string key;
  std::string authority;
  Seconds dead = 30;
};

// One gRPC stream for each link. Throws if it cannot listen. Its destructor first delivers what
// closed links still owe, for two seconds at most.
std::unique_ptr<RealNetwork> make_grpc_network(const GrpcOptions& options);

}  // namespace cleave
