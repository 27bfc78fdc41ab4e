#pragma once

#include <optional>
#include <string>
#include <vector>

#include "framework/ir/attrs.h"
#include "rpc/protocol/network.h"

namespace cleave {

// A job's trainer processes, as one pserver knows them.
class Seats {
 public:
  enum class State : uint8_t { kVacant, kTaken, kLeft, kLost };

  explicit Seats(Network& network) : network_(&network) {}

  // 0 until the first trainer says how many there are.
  [[nodiscard]] int size() const { return static_cast<int>(seats_.size()); }
  void resize(int size) { seats_.resize(size); }

  [[nodiscard]] State state(int rank) const { return seats_[rank].state; }
  [[nodiscard]] int count(State state) const;
  [[nodiscard]] Link link(int rank) const { return seats_[rank].link; }
  [[nodiscard]] std::optional<int> rank_on(Link link) const;

  // A trainer that has taken a dead one's seat and pushed nothing yet. The job does not need it.
  [[nodiscard]] bool is_newcomer(int rank) const { return seats_[rank].newcomer; }

  void take(int rank, Link link) {
    seats_[rank] = {State::kTaken, link, state(rank) == State::kLost};
  }
  void note_push(int rank) { seats_[rank].newcomer = false; }
  // Closes the link.
  void give_up(int rank, State state);
  void send_to_all(const Message& message);

  // "is alive but slow", "never came" and so on.
  [[nodiscard]] std::string condition(int rank) const;
  // "trainer 1", for each seat that is vacant.
  [[nodiscard]] Names vacancies() const;

 private:
  struct Seat {
    State state = State::kVacant;
    Link link = 0;
    bool newcomer = false;
  };

  Network* network_;
  std::vector<Seat> seats_;
};

}  // namespace cleave
