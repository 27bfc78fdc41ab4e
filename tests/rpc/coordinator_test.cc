#include "rpc/cluster/coordinator.h"

#include <gtest/gtest.h>

#include "engine/build/all_ops.h"
#include "rpc/server/pserver.h"

namespace cleave {
namespace {

// Has one link, and drops what is sent.
struct OneLinkNetwork final : Network {
  static constexpr Link kLink = 1;

  Link connect(const std::string& /*address*/) override { return kLink; }
  void send(Link /*link*/, Message /*message*/) override {}
  void close(Link /*link*/) override {}
  LinkHealth health(Link /*link*/) override { return link_health; }
  std::optional<LinkEvent> next(Seconds /*patience*/) override { return std::nullopt; }
  Seconds now() override { return 0; }
  void report(const std::string& /*line*/) override {}

  LinkHealth link_health;
};

TEST(Coordinator, IsNotSaidNeverToHaveComeOnceItsLinkIsGone) {
  OneLinkNetwork network;
  wire::Registration own;
  own.set_pserver(1);
  own.set_pservers(2);
  own.set_address("b:2");
  Coordinator coordinator(network, "a:1", own);
  EXPECT_EQ(coordinator.missing(), Names{"pserver 0 (a:1)"});
  network.link_health.ever_connected = true;
  EXPECT_EQ(coordinator.missing(), Names());
  network.link_health = {};
  EXPECT_EQ(coordinator.forget(OneLinkNetwork::kLink), "pserver 0 (a:1)");
  EXPECT_EQ(coordinator.missing(), Names());
}

TEST(FirstCause, IsThePserverIfItWasToldToStopBeforeATrainerFailed) {
  for (const bool is_stopped : {false, true}) {
    OneLinkNetwork network;
    bool follows = false;
    Pserver pserver(network, {.on_others_failure = [&] { follows = true; }}, all_ops());
    Message hello;
    hello.as_request().mutable_hello()->set_trainers(1);
    hello.as_request().mutable_hello()->set_pservers(1);
    pserver.handle({OneLinkNetwork::kLink, hello});
    if (is_stopped) pserver.stop("was told to stop");
    pserver.handle({OneLinkNetwork::kLink, failure_message("trainer 0 failed")});
    EXPECT_EQ(follows, !is_stopped);
  }
}

}  // namespace
}  // namespace cleave
