#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "rpc/wire/message.h"

namespace cleave {

// Delivers each message once and in order, or is lost. Never 0.
using Link = uint64_t;

enum class LinkLoss : uint8_t {
  kCertain,
  kSilence,   // so that the fault may as well be at this end
  kForgotten  // the peer lives, and has given this process up
};

struct LinkEvent {
  Link link = 0;
  std::optional<Message> message;  // without one, the link is gone
  std::string reason;              // and this follows the peer's name to say why
  LinkLoss loss = LinkLoss::kCertain;
};

struct LinkHealth {
  bool connected = false;
  bool ever_connected = false;
  Seconds silence = 0;
  std::string last_error;
  bool nobody_listens = false;  // when it last dialled
};

// All that the protocol knows of the world. Thread-safe.
class Network {
 public:
  virtual ~Network() = default;

  // Keeps trying until it succeeds or is closed. Messages can be sent at once.
  virtual Link connect(const std::string& address) = 0;
  // These do nothing if the link is gone. What was sent before `close` is still delivered.
  virtual void send(Link link, Message message) = 0;
  virtual void close(Link link) = 0;
  // Starts to send the values of a message whose header is `ahead`, if that gains time. The link's
  // next exchange then need not carry them. The peer sees only that exchange.
  // NOLINTNEXTLINE(performance-unnecessary-value-param)
  virtual void send_ahead(Link /*link*/, Message /*values*/) {}
  [[nodiscard]] virtual LinkHealth health(Link link) = 0;

  // Waits at most that long for an event. A link that a peer made first shows in its messages.
  virtual std::optional<LinkEvent> next(Seconds patience) = 0;
  [[nodiscard]] virtual Seconds now() = 0;
  // Tells the user.
  virtual void report(const std::string& line) = 0;
};

}  // namespace cleave
