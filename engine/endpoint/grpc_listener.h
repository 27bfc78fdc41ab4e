#pragma once

#include <memory>

#include "engine/endpoint/service.h"
#include "rpc/transport/socket.h"

namespace cleave::endpoint {

// Serves gRPC on connections that were accepted elsewhere, on a thread of its own.
class GrpcListener {
 public:
  explicit GrpcListener(Service& service);
  GrpcListener(const GrpcListener&) = delete;
  GrpcListener& operator=(const GrpcListener&) = delete;
  // Waits for the calls under way.
  ~GrpcListener();

  // Nothing of it has been read, and it does not block.
  void take(Socket connection);

 private:
  class Calls;

  std::unique_ptr<Calls> calls_;
};

}  // namespace cleave::endpoint
