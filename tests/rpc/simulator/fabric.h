#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "rpc/link/link_manager.h"
#include "rpc/wire/codec.h"
#include "tests/rpc/simulator/dice.h"
#include "tests/rpc/simulator/timeline.h"

namespace cleave::sim {

class Node;

std::string join_pieces(const std::vector<Piece>& pieces);

// The wires between machines. Like TCP, a connection carries the codec's bytes in order, late and
// cut anywhere, until it breaks.
class Fabric {
 public:
  Fabric(Timeline& timeline, uint64_t seed, Seconds usual_delay);

  [[nodiscard]] Timeline& timeline() const { return *timeline_; }

  // Breaks a connection, if there is one, and loses some of what is under way.
  void reset_any();
  // The same, but neither end is told.
  void silence_any();
  // Holds up everything between two machines, or between `machine` and all if `other` is empty.
  void cut(const std::string& machine, const std::string& other, Seconds duration);

  // Sees each packet with a message as it leaves.
  std::function<void(const Node& sender, const Message& message)> on_message;
  std::function<void(const Node& node, const std::string& line)> on_report;

 private:
  friend class Node;

  struct Item {
    enum Kind : uint8_t { kCall, kBytes, kEnd };

    Kind kind;
    std::string content;  // for kEnd, the reason
    std::shared_ptr<std::vector<std::byte>> shared_memory;
  };
  struct End {
    std::string machine;
    Node* node = nullptr;  // null once it has hung up
    Encoder encoder;
    Decoder decoder;
    std::deque<Item> inbound;
    bool deaf = false;
  };
  struct Cut {
    std::string machine;
    std::string other;
    Seconds until;
  };

  // The ends of a connection are numbered 2n + 2 and 2n + 3.
  End& end(Connection connection) { return ends_[connection - 2]; }
  static Connection opposite(Connection connection) { return connection ^ 1U; }

  Connection dial(Node& caller, const std::string& address);
  void transmit(Connection connection, const Packet& packet);
  void hang_up(Connection connection);
  void unplug(const Node& node);

  void post(Connection to, Item item);
  void arrive(Connection to);
  void lose_some(Connection to);
  void break_any(bool silently);
  [[nodiscard]] Seconds healed_at(const std::string& a, const std::string& b) const;

  Timeline* timeline_;
  Dice dice_;
  Seconds usual_delay_;
  std::map<std::string, Node*> listeners_;
  std::deque<End> ends_;
  std::vector<Cut> cuts_;
};

// One process's Network: the real link manager over the fabric, driven as the gRPC transport does.
class Node final : public Network, private Wire {
 public:
  // The machine's name is also the address at which it listens.
  Node(Fabric& fabric, std::string machine, Seconds dead);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  Link connect(const std::string& address) override;
  void send(Link link, Message message) override;
  void send_ahead(Link link, Message values) override {
    link_manager_.send_ahead(link, std::move(values));
  }
  void close(Link link) override;
  LinkHealth health(Link link) override { return link_manager_.health(link); }
  // Only a strand can have patience.
  std::optional<LinkEvent> next(Seconds patience) override;
  Seconds now() override { return fabric_->timeline().now(); }
  void report(const std::string& line) override;

  [[nodiscard]] const std::string& machine() const { return machine_; }
  [[nodiscard]] bool is_up() const { return up_; }
  // Goes down once closed links have delivered what they owe.
  void exit() { exiting_ = true; }
  // Goes down at once. Its code then finds that every link fails, and so unwinds unheard.
  void kill();
  // As SIGSTOP does: its clock stands still, and it sends and takes nothing.
  void freeze(Seconds duration);

  std::function<void()> on_event;

 private:
  friend class Fabric;

  Connection dial(const std::string& address) override { return fabric_->dial(*this, address); }
  void transmit(Connection connection, const Packet& packet) override {
    fabric_->transmit(connection, packet);
  }
  void hang_up(Connection connection) override { fabric_->hang_up(connection); }
  void deliver(LinkEvent event);
  void tick();

  Fabric* fabric_;
  std::string machine_;
  Seconds born_at_;
  Seconds frozen_until_ = 0;
  LinkManager link_manager_;
  std::deque<LinkEvent> events_;
  Link last_dialled_ = 0;
  Link last_failed_ = 0;
  bool up_ = true;
  bool exiting_ = false;
};

}  // namespace cleave::sim
