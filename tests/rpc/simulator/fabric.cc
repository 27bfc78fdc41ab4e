#include "tests/rpc/simulator/fabric.h"

#include <algorithm>

namespace cleave::sim {

constexpr const char* kRefused = "Connection refused";

std::string join_pieces(const std::vector<Piece>& pieces) {
  std::string bytes;
  for (const Piece& piece : pieces) {
    bytes += piece.head;
    for (const Piece::Chunk& chunk : piece.chunks) {
      bytes.append(reinterpret_cast<const char*>(chunk.bytes.data()), chunk.bytes.size());
    }
  }
  return bytes;
}

Fabric::Fabric(Timeline& timeline, uint64_t seed, Seconds usual_delay)
    : timeline_(&timeline), dice_(seed), usual_delay_(usual_delay) {}

Connection Fabric::dial(Node& caller, const std::string& address) {
  const Connection connection = ends_.size() + 2;
  ends_.push_back({.machine = caller.machine(), .node = &caller});
  ends_.push_back({.machine = address});
  post(opposite(connection), {Item::kCall});
  return connection;
}

void Fabric::transmit(Connection connection, const Packet& packet) {
  End& own = end(connection);
  if (own.node == nullptr) return;
  if (packet.message && on_message) on_message(*own.node, *packet.message);
  Encoded encoded = own.encoder.lay_out(packet);
  if (dice_.chance(0.3)) {
    const auto memory = std::make_shared<std::vector<std::byte>>(encoded.shared_bytes());
    encoded.move_arrays_to(*memory);
    post(opposite(connection), {Item::kBytes, std::move(encoded.head), memory});
    return;
  }
  std::string bytes = join_pieces(std::move(encoded).to_pieces());
  if (dice_.chance(0.1)) {
    const size_t first = dice_.bits() % bytes.size();
    post(opposite(connection), {Item::kBytes, bytes.substr(0, first)});
    bytes.erase(0, first);
  }
  post(opposite(connection), {Item::kBytes, std::move(bytes)});
}

// As with a cancelled gRPC call, what was written last may never leave.
void Fabric::hang_up(Connection connection) {
  if (std::exchange(end(connection).node, nullptr) == nullptr) return;
  lose_some(opposite(connection));
  post(opposite(connection), {Item::kEnd, "the connection broke"});
}

void Fabric::unplug(const Node& node) {
  std::erase_if(listeners_, [&](const auto& listener) { return listener.second == &node; });
  for (Connection connection = 2; connection < ends_.size() + 2; ++connection) {
    if (end(connection).node == &node) hang_up(connection);
  }
}

void Fabric::post(Connection to, Item item) {
  if (end(to).deaf) return;
  end(to).deaf = item.kind == Item::kEnd;
  end(to).inbound.push_back(std::move(item));
  const Seconds longest = usual_delay_ * (dice_.chance(0.03) ? 10 : 2);
  timeline_->after(dice_.between(0, longest), [this, to] { arrive(to); });
}

// Each call takes the oldest item, so that no draw of delays changes their order.
void Fabric::arrive(Connection to) {
  End& own = end(to);
  if (own.inbound.empty()) return;
  const Seconds wait = healed_at(own.machine, end(opposite(to)).machine) - timeline_->now();
  if (wait > 0) {
    timeline_->after(wait + dice_.between(0, usual_delay_), [this, to] { arrive(to); });
    return;
  }
  const Item item = std::move(own.inbound.front());
  own.inbound.pop_front();
  if (item.kind == Item::kCall) {
    const auto listener = listeners_.find(own.machine);
    if (listener == listeners_.end()) {
      post(opposite(to), {Item::kEnd, kRefused});
      return;
    }
    own.node = listener->second;
    own.node->link_manager_.on_accepted(to);
  } else if (own.node != nullptr && item.kind == Item::kEnd) {
    std::exchange(own.node, nullptr)
        ->link_manager_.on_broken(
            to, item.content == kRefused ? Breakage::kNoListener : Breakage::kPassing,
            item.content);
  } else if (Node* node = own.node) {
    std::vector<Packet> packets;
    if (item.shared_memory) own.decoder.lend(*item.shared_memory, item.shared_memory);
    own.decoder.decode(std::as_bytes(std::span(item.content)), packets);
    node->link_manager_.on_heard(to);
    for (const Packet& packet : packets) node->link_manager_.on_packet(to, packet);
  }
}

void Fabric::lose_some(Connection to) {
  std::deque<Item>& inbound = end(to).inbound;
  if (!end(to).deaf) inbound.resize(dice_.bits() % (inbound.size() + 1));
}

void Fabric::break_any(bool silently) {
  std::vector<Connection> open;
  for (Connection caller = 2; caller < ends_.size() + 2; caller += 2) {
    if (end(caller).node != nullptr && !end(caller).deaf) open.push_back(caller);
  }
  if (open.empty()) return;
  const Connection caller = open[dice_.bits() % open.size()];
  for (const Connection to : {caller, opposite(caller)}) {
    lose_some(to);
    // The listener may not hear of a reset before the caller is back.
    if (!silently && (to == caller || dice_.chance(0.7))) {
      post(to, {Item::kEnd, "Connection reset by peer"});
    }
    end(to).deaf = true;
  }
}

void Fabric::reset_any() { break_any(false); }

void Fabric::silence_any() { break_any(true); }

void Fabric::cut(const std::string& machine, const std::string& other, Seconds duration) {
  cuts_.push_back({machine, other, timeline_->now() + duration});
}

Seconds Fabric::healed_at(const std::string& a, const std::string& b) const {
  Seconds latest = 0;
  for (const Cut& cut : cuts_) {
    const auto parts = [&](const std::string& one, const std::string& other) {
      return cut.machine == one && (cut.other.empty() || cut.other == other);
    };
    if (parts(a, b) || parts(b, a)) latest = std::max(latest, cut.until);
  }
  return latest;
}

Node::Node(Fabric& fabric, std::string machine, Seconds dead)
    : fabric_(&fabric),
      machine_(std::move(machine)),
      born_at_(fabric.timeline().now()),
      link_manager_(*this, dead, fabric.dice_.bits(),
                    [this](LinkEvent event) { deliver(std::move(event)); }) {
  fabric.listeners_[machine_] = this;
  tick();
}

Link Node::connect(const std::string& address) {
  return last_dialled_ = up_ ? link_manager_.connect(address) : last_dialled_ + 1;
}

void Node::send(Link link, Message message) {
  if (up_) link_manager_.send(link, std::move(message));
}

void Node::close(Link link) {
  if (up_) link_manager_.close(link);
}

std::optional<LinkEvent> Node::next(Seconds patience) {
  if (up_ && events_.empty() && patience > 0) fabric_->timeline().sleep(patience);
  if (!up_) {
    return LinkEvent{(++last_failed_ % last_dialled_) + 1, failure_message("it was killed")};
  }
  if (events_.empty()) return std::nullopt;
  LinkEvent event = std::move(events_.front());
  events_.pop_front();
  return event;
}

void Node::report(const std::string& line) {
  if (up_ && fabric_->on_report) fabric_->on_report(*this, line);
}

void Node::deliver(LinkEvent event) {
  events_.push_back(std::move(event));
  if (on_event) on_event();
}

void Node::kill() {
  up_ = false;
  fabric_->unplug(*this);
}

void Node::freeze(Seconds duration) {
  const Seconds until = std::max(frozen_until_, now() + duration);
  born_at_ += until - std::max(frozen_until_, now());
  frozen_until_ = until;
  fabric_->cut(machine_, "", duration);
}

void Node::tick() {
  if (up_ && exiting_ && !link_manager_.lingers()) kill();
  if (!up_) return;
  if (now() >= frozen_until_) link_manager_.tick(now() - born_at_);
  fabric_->timeline().after(kTick / 2, [this] { tick(); });
}

}  // namespace cleave::sim
