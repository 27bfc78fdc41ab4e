#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "rpc/transport/socket.h"

namespace cleave {

// Accepts connections on a thread of its own, and tells those that open with TLS from the others.
// A port of gRPC's own serves only one kind, but Kubernetes' probes have no TLS.
class Acceptor {
 public:
  // The first byte is still unread.
  using Handler = std::function<void(Socket connection, bool is_tls)>;

  Acceptor(std::vector<Socket> listeners, Handler handler);
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor();

 private:
  void run();

  std::vector<Socket> listeners_;
  Handler handler_;
  Socket stop_;
  std::thread thread_;
};

}  // namespace cleave
