#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "rpc/link/network.h"

namespace cleave {

// Delivers packets in order until it breaks, which it may do at any time or silently. Never 0.
using Connection = uint64_t;

// What another connection to the same peer can hope for.
enum class Breakage : uint8_t {
  kPassing,
  kNoListener,  // as yet, or any more
  kFinal,       // it would fare no better
};

// None of these may call back into the manager.
class Wire {
 public:
  virtual ~Wire() = default;

  virtual Connection dial(const std::string& address) = 0;
  virtual void transmit(Connection connection, const Packet& packet) = 0;
  virtual void hang_up(Connection connection) = 0;
};

// Makes links out of connections: it numbers messages, redials, resends what was not received,
// drops repeats, and gives a peer up when its heartbeats stop. A transport calls it from a thread
// that does nothing else, so a process that is only slow stays alive. Not thread-safe.
class LinkManager {
 public:
  // No other process may have the same seed.
  LinkManager(Wire& wire, Seconds dead, uint64_t seed, std::function<void(LinkEvent)> deliver);

  // As in Network.
  Link connect(const std::string& address);
  void send(Link link, Message message);
  void send_ahead(Link link, Message values);
  void close(Link link);
  [[nodiscard]] LinkHealth health(Link link) const;
  // Whether a closed link still has something to deliver. That lasts two seconds at most, or for a
  // goodbye the liveness limit.
  [[nodiscard]] bool lingers() const;
  [[nodiscard]] bool has_open_links() const;

  void on_accepted(Connection connection);
  void on_packet(Connection connection, const Packet& packet);
  // Part of a packet has arrived.
  void on_heard(Connection connection);
  void on_broken(Connection connection, Breakage breakage, const std::string& reason);
  // Sets the time, and does what is due.
  void tick(Seconds now);

 private:
  struct Peer {
    Link link = 0;
    std::string address;  // empty if the peer dialled
    uint64_t key = 0;
    uint64_t process = 0;  // as in wire::Open
    Seconds dead = 0;
    Connection connection = 0;
    bool up = false;      // both sides have sent Open on this connection
    bool opened = false;  // on any
    uint64_t sent = 0;
    uint64_t received = 0;
    std::deque<Packet> unconfirmed;
    Seconds last_heard = 0;
    Seconds last_sent = 0;
    Seconds dialled_at = 0;
    std::optional<Seconds> closed_at;
    std::string last_error;
    bool nobody_listens = false;
    bool was_slow = false;  // some connection to it has been given up
  };

  Peer* peer_on(Connection connection);
  void enqueue(Peer& peer, Packet packet);
  void transmit(Peer& peer, Packet packet);
  void send_open(Peer& peer);
  void dial(Peer& peer);
  void disconnect(Peer& peer);
  void drop(Peer& peer, const std::string& reason, LinkLoss loss = LinkLoss::kCertain);
  void answer(Connection connection, const Packet& packet);
  void come_up(Peer& peer, const wire::Control& control);
  void receive(Peer& peer, const Packet& packet);
  void tick(Peer& peer);

  Wire* wire_;
  Seconds dead_;
  uint64_t seed_;
  std::function<void(LinkEvent)> deliver_;
  Seconds now_ = 0;
  Link last_link_ = 0;
  std::map<Link, Peer> peers_;
  std::map<Connection, Link> links_;
  std::map<Connection, Seconds> strays_;  // connections with no link, and when to hang up
};

}  // namespace cleave
