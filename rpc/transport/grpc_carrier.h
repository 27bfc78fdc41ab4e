#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "rpc/transport/address.h"
#include "rpc/transport/carrier.h"
#include "rpc/transport/network_options.h"

namespace cleave {

// One gRPC stream for each connection. Callers write from their own thread, and threads of its own
// read and decode. Thread-safe.
class GrpcCarrier {
 public:
  // Says whether those addresses have become reachable in a better way.
  using HasShortcut = std::function<bool(std::span<const Address>)>;

  // Throws if a certificate cannot be used. The keys, for TokenProof, must outlive it.
  GrpcCarrier(const NetworkOptions& options, std::span<const std::string> keys,
              CarrierEvents& events, HasShortcut has_shortcut);
  // Breaks all its connections.
  ~GrpcCarrier();

  // Lets gRPC's own threads idle, and not end, when the last carrier is gone.
  static void outlive_the_process();

  void listen(std::vector<Socket> sockets, bool on_loopback);
  std::shared_ptr<Channel> dial(Connection connection, const std::string& name,
                                std::vector<Address> addresses);
  // For each tick. Starts the reads that were put off, and does what is ready if its own threads
  // are at other work.
  void catch_up();

 private:
  class Streams;

  std::unique_ptr<Streams> streams_;
};

}  // namespace cleave
