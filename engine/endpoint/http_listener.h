#pragma once

#include <functional>
#include <memory>

#include "engine/endpoint/service.h"
#include "rpc/transport/socket.h"

namespace cleave::endpoint {

// Accepts all connections and serves those of HTTP/1, on one thread that never waits for a client
// or for a prediction.
class HttpListener {
 public:
  // Connections that open as HTTP/2 go to `hand_over`, unread.
  HttpListener(Socket listening, Service& service, std::function<void(Socket)> hand_over);
  HttpListener(const HttpListener&) = delete;
  HttpListener& operator=(const HttpListener&) = delete;
  // Waits for the requests under way.
  ~HttpListener();

 private:
  class Loop;

  std::unique_ptr<Loop> loop_;
};

}  // namespace cleave::endpoint
