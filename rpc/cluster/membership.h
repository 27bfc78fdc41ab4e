#pragma once

#include <optional>
#include <string>
#include <vector>

#include "framework/ir/attrs.h"
#include "rpc/link/network.h"

namespace cleave {

// A job's trainer processes, as one pserver knows them.
class Membership {
 public:
  enum class State : uint8_t { kAwaited, kPresent, kLeft, kLost };

  explicit Membership(Network& network) : network_(&network) {}

  // 0 until the first trainer says how many there are.
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  void resize(int size) { members_.resize(size); }

  [[nodiscard]] State state(int rank) const { return members_[rank].state; }
  [[nodiscard]] int count(State state) const;
  [[nodiscard]] Link link(int rank) const { return members_[rank].link; }
  [[nodiscard]] std::optional<int> rank_on(Link link) const;

  // A trainer that has taken a dead one's rank and pushed nothing yet. The job does not need it.
  [[nodiscard]] bool is_newcomer(int rank) const { return members_[rank].newcomer; }

  void take(int rank, Link link) {
    members_[rank] = {State::kPresent, link, state(rank) == State::kLost};
  }
  void note_push(int rank) { members_[rank].newcomer = false; }
  // Closes the link.
  void give_up(int rank, State state);
  void send_to_all(const Message& message);

  // "is alive but slow", "never came" and so on.
  [[nodiscard]] std::string condition(int rank) const;
  // "trainer 1", for each that has not come.
  [[nodiscard]] Names awaited() const;

 private:
  struct Member {
    State state = State::kAwaited;
    Link link = 0;
    bool newcomer = false;
  };

  Network* network_;
  std::vector<Member> members_;
};

}  // namespace cleave
