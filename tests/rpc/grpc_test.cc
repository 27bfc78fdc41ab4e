#include <gtest/gtest.h>

#include <chrono>
#include <thread>

#include "rpc/transport/socket_network.h"

namespace cleave {
namespace {

std::unique_ptr<RealNetwork> grpc_network(bool listens) {
  return make_socket_network({.listen = listens ? "127.0.0.1:0" : "",
                              .token = "a test's own secret, of 32 bytes or more",
                              .shared_memory = false});
}

// After a reply, the dialler does not read until it writes again. That write fails here.
TEST(OverGrpc, WhatThePeerSentBeforeItEndedArrivesAfterAFailedWrite) {
  constexpr int kLastWords = 4;
  for (int round = 0; round < 5; ++round) {
    auto listener = grpc_network(true);
    const auto dialler = grpc_network(false);
    const Link link = dialler->connect(listener->address());
    Message request;
    request.as_request().set_id(1);
    dialler->send(link, request);
    const Link accepted = listener->next(30).value_or(LinkEvent()).link;
    Message reply;
    reply.as_reply().set_id(1);
    listener->send(accepted, reply);
    ASSERT_TRUE(dialler->next(30));
    Message warning;
    warning.header.set_warning("last words");
    for (int i = 0; i < kLastWords; ++i) listener->send(accepted, warning);
    std::this_thread::sleep_for(std::chrono::milliseconds(3));
    listener.reset();

    dialler->send(link, request);

    for (int i = 0; i < kLastWords; ++i) {
      const LinkEvent event = dialler->next(5).value_or(LinkEvent());
      ASSERT_TRUE(event.message && event.message->header.has_warning()) << round << ", " << i;
    }
  }
}

}  // namespace
}  // namespace cleave
