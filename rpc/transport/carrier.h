#pragma once

#include <memory>
#include <span>
#include <string>

#include "rpc/link/link_manager.h"

// What a network and its ways to connect know of each other. Neither side holds a lock that its own
// side needs while it calls the other.
namespace cleave {

// The sending end of one connection. One thread at a time calls it.
class Channel {
 public:
  virtual ~Channel() = default;

  // Never waits for the peer. Gives the number of the packet's bytes.
  virtual int64_t send(const Packet& packet) = 0;
  virtual void cancel() = 0;
};

// Thread-safe.
class CarrierEvents {
 public:
  virtual ~CarrierEvents() = default;

  virtual Connection on_accepted(std::shared_ptr<Channel> channel) = 0;
  // So many bytes have arrived, and have completed these packets. A call of `pass_on` must follow.
  virtual void on_received(Connection connection, std::span<const Packet> packets,
                           size_t bytes) = 0;
  // `can_work` says that this thread may be kept for as long as a step takes.
  virtual void pass_on(bool can_work) = 0;
  virtual void on_broken(Connection connection, Breakage breakage, const std::string& reason) = 0;
};

}  // namespace cleave
