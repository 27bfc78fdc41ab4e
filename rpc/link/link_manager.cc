#include "rpc/link/link_manager.h"

#include <fmt/core.h>

#include <algorithm>

#include "framework/base/hash.h"

namespace cleave {
namespace {

constexpr Seconds kRedialPause = 0.1;
constexpr Seconds kLeastHandshakeTime = 5;

Seconds heartbeat_period(Seconds dead) { return std::min(1.0, dead / 10); }

bool is_goodbye(const Packet& packet) {
  return packet.message && packet.message->header.has_goodbye();
}

}  // namespace

LinkManager::LinkManager(Wire& wire, Seconds dead, uint64_t seed,
                         std::function<void(LinkEvent)> deliver)
    : wire_(&wire), dead_(dead), seed_(seed), deliver_(std::move(deliver)) {}

Link LinkManager::connect(const std::string& address) {
  const Link link = ++last_link_;
  Peer& peer = peers_[link] = {.link = link,
                               .address = address,
                               .key = mix_bits(mix_bits(seed_) + link),
                               .dead = dead_,
                               .last_heard = now_};
  dial(peer);
  return link;
}

void LinkManager::send(Link link, Message message) {
  const auto peer = peers_.find(link);
  if (peer == peers_.end() || peer->second.closed_at) return;
  enqueue(peer->second, {.message = std::make_shared<Message>(std::move(message))});
}

void LinkManager::send_ahead(Link link, Message values) {
  const auto peer = peers_.find(link);
  if (peer == peers_.end() || !peer->second.up || peer->second.closed_at) return;
  transmit(peer->second, {.message = std::make_shared<Message>(std::move(values))});
}

void LinkManager::close(Link link) {
  const auto peer = peers_.find(link);
  if (peer == peers_.end() || peer->second.closed_at) return;
  peer->second.closed_at = now_;
  Packet packet;
  packet.control.set_close(true);
  enqueue(peer->second, std::move(packet));
}

LinkHealth LinkManager::health(Link link) const {
  const auto at = peers_.find(link);
  if (at == peers_.end()) return {};
  const Peer& peer = at->second;
  const Seconds silence = now_ - peer.last_heard;
  return {.connected = peer.up && silence < (3 * heartbeat_period(peer.dead)) + (2 * kTick),
          .ever_connected = peer.opened,
          .silence = silence,
          .last_error = peer.last_error,
          .nobody_listens = peer.nobody_listens};
}

bool LinkManager::lingers() const {
  return std::ranges::any_of(peers_,
                             [](const auto& entry) { return entry.second.closed_at.has_value(); });
}

bool LinkManager::has_open_links() const {
  return std::ranges::any_of(peers_, [](const auto& entry) { return !entry.second.closed_at; });
}

LinkManager::Peer* LinkManager::peer_on(Connection connection) {
  const auto link = links_.find(connection);
  return link == links_.end() ? nullptr : &peers_.at(link->second);
}

void LinkManager::enqueue(Peer& peer, Packet packet) {
  packet.control.set_sequence(++peer.sent);
  peer.unconfirmed.push_back(packet);
  if (peer.up) transmit(peer, std::move(packet));
}

void LinkManager::transmit(Peer& peer, Packet packet) {
  packet.control.set_received(peer.received);
  peer.last_sent = now_;
  wire_->transmit(peer.connection, packet);
}

void LinkManager::send_open(Peer& peer) {
  Packet packet;
  wire::Open& open = *packet.control.mutable_open();
  open.set_version(kProtocolVersion);
  open.set_key(peer.key);
  open.set_resume(peer.opened);
  open.set_dead_seconds(peer.dead);
  open.set_process(mix_bits(~seed_));
  transmit(peer, std::move(packet));
}

void LinkManager::dial(Peer& peer) {
  peer.connection = wire_->dial(peer.address);
  peer.dialled_at = now_;
  links_[peer.connection] = peer.link;
  send_open(peer);
}

void LinkManager::disconnect(Peer& peer) {
  if (links_.erase(peer.connection) > 0) wire_->hang_up(peer.connection);
  peer.connection = 0;
  peer.up = false;
}

void LinkManager::drop(Peer& peer, const std::string& reason, LinkLoss loss) {
  disconnect(peer);
  const Link link = peer.link;
  if (!peer.closed_at) deliver_({.link = link, .reason = reason, .loss = loss});
  peers_.erase(link);
}

void LinkManager::on_accepted(Connection connection) { strays_[connection] = now_ + dead_; }

void LinkManager::on_heard(Connection connection) {
  if (Peer* peer = peer_on(connection)) peer->last_heard = now_;
}

void LinkManager::on_broken(Connection connection, Breakage breakage, const std::string& reason) {
  strays_.erase(connection);
  Peer* peer = peer_on(connection);
  if (peer == nullptr) return;
  peer->last_error = reason;
  peer->nobody_listens = breakage == Breakage::kNoListener;
  // The last words are given up only if nobody listens any more, or ever did.
  const bool has_ended = peer->closed_at && (!peer->opened || breakage == Breakage::kNoListener);
  links_.erase(connection);
  disconnect(*peer);
  if (breakage == Breakage::kFinal || has_ended) drop(*peer, reason);
}

void LinkManager::on_packet(Connection connection, const Packet& packet) {
  Peer* peer = peer_on(connection);
  if (peer == nullptr) {
    if (packet.control.has_open() && strays_.contains(connection)) answer(connection, packet);
    return;
  }
  peer->last_heard = now_;
  if (!packet.control.refusal().empty()) {
    const bool is_same = peer->opened && packet.control.open().process() == peer->process;
    drop(*peer, packet.control.refusal(), is_same ? LinkLoss::kForgotten : LinkLoss::kCertain);
  } else if (peer->up) {
    receive(*peer, packet);
  } else if (packet.control.has_open()) {
    come_up(*peer, packet.control);
  }
}

void LinkManager::answer(Connection connection, const Packet& packet) {
  const wire::Open& open = packet.control.open();
  auto known = std::ranges::find_if(peers_, [&](const auto& entry) {
    return entry.second.address.empty() && entry.second.key == open.key();
  });
  Packet refusal;
  if (open.version() != kProtocolVersion) {
    refusal.control.set_refusal(
        fmt::format("speaks protocol version {}, but this process speaks {}", kProtocolVersion,
                    open.version()));
  } else if (open.resume() && known == peers_.end()) {
    refusal.control.set_refusal(
        "no longer knows this process: it was restarted and is a new process that has lost its "
        "state, or it gave this one up for dead");
  }
  if (!refusal.control.refusal().empty()) {
    refusal.control.mutable_open()->set_process(mix_bits(~seed_));
    strays_[connection] = now_ + kLinger;
    wire_->transmit(connection, refusal);
    return;
  }
  if (known == peers_.end()) {
    const Link link = ++last_link_;
    known = peers_.emplace(link, Peer{.link = link, .key = open.key(), .dead = dead_}).first;
  }
  Peer& peer = known->second;
  disconnect(peer);
  strays_.erase(connection);
  peer.connection = connection;
  peer.last_heard = now_;
  links_[connection] = peer.link;
  send_open(peer);
  come_up(peer, packet.control);
}

void LinkManager::come_up(Peer& peer, const wire::Control& control) {
  if (control.open().dead_seconds() >= kLeastTimeLimit) {
    peer.dead = std::min(peer.dead, control.open().dead_seconds());
  }
  peer.up = peer.opened = true;
  peer.process = control.open().process();
  peer.last_error.clear();
  peer.nobody_listens = false;
  for (const Packet& packet : peer.unconfirmed) {
    if (packet.control.sequence() > control.received()) transmit(peer, packet);
  }
}

void LinkManager::receive(Peer& peer, const Packet& packet) {
  const wire::Control& control = packet.control;
  while (!peer.unconfirmed.empty() &&
         peer.unconfirmed.front().control.sequence() <= control.received()) {
    peer.unconfirmed.pop_front();
  }
  if (control.sequence() > peer.received + 1) {
    drop(peer, "skipped a message");
    return;
  }
  const bool is_new = control.sequence() == peer.received + 1;
  if (is_new) ++peer.received;
  if (is_new && control.close()) {
    // The peer hangs up once it has this confirmation.
    transmit(peer, {});
    links_.erase(peer.connection);
    strays_[peer.connection] = now_ + kLinger;
    drop(peer, "closed the connection");
  } else if (peer.closed_at) {
    if (peer.unconfirmed.empty()) drop(peer, "");
  } else if (is_new && packet.message) {
    deliver_({.link = peer.link, .message = *packet.message});
  }
}

void LinkManager::tick(Seconds now) {
  now_ = now;
  for (auto at = peers_.begin(); at != peers_.end();) tick((at++)->second);
  std::erase_if(strays_, [&](const auto& stray) {
    if (now_ < stray.second) return false;
    wire_->hang_up(stray.first);
    return true;
  });
}

void LinkManager::tick(Peer& peer) {
  const Seconds silence = now_ - peer.last_heard;
  // Without its goodbye, a trainer that has finished would be taken for dead.
  if (peer.closed_at && now_ > *peer.closed_at + (std::ranges::any_of(peer.unconfirmed, is_goodbye)
                                                      ? std::max(peer.dead, kLinger)
                                                      : kLinger)) {
    drop(peer, "");
    return;
  }
  if (peer.opened && silence > peer.dead) {
    drop(peer,
         fmt::format("is dead: it has answered no heartbeat for {:g} s{}", peer.dead,
                     peer.last_error.empty() ? "" : " (" + peer.last_error + ")"),
         LinkLoss::kSilence);
    return;
  }
  if (peer.up && now_ >= peer.last_sent + heartbeat_period(peer.dead)) transmit(peer, {});
  if (peer.address.empty()) return;
  // A connection can break without a word, and a new one is often quicker than TCP's retries.
  // The first handshake is tried again before a pserver would give that peer up.
  const Seconds failover = TimeLimits{.dead = peer.dead}.failover();
  const Seconds patience = peer.opened     ? failover * 2 / 3
                           : peer.was_slow ? kLeastHandshakeTime
                                           : std::min(kLeastHandshakeTime, 1.25 * failover);
  if (std::min(silence, now_ - peer.dialled_at) > patience) {
    peer.was_slow = true;
    disconnect(peer);
  }
  if (peer.connection == 0 && now_ >= peer.dialled_at + kRedialPause) dial(peer);
}

}  // namespace cleave
