#include "rpc/protocol/seats.h"

#include <fmt/core.h>

#include <algorithm>

namespace cleave {

int Seats::count(State state) const {
  return static_cast<int>(std::ranges::count(seats_, state, &Seat::state));
}

std::optional<int> Seats::rank_on(Link link) const {
  const auto seat = std::ranges::find(seats_, link, &Seat::link);
  return seat == seats_.end() ? std::nullopt : std::optional<int>(seat - seats_.begin());
}

void Seats::give_up(int rank, State state) {
  network_->close(seats_[rank].link);
  seats_[rank] = {.state = state};
}

void Seats::send_to_all(const Message& message) {
  for (const Seat& seat : seats_) {
    if (seat.state == State::kTaken) network_->send(seat.link, message);
  }
}

std::string Seats::condition(int rank) const {
  if (state(rank) == State::kVacant) return "never came";
  if (state(rank) == State::kLeft) return "has left";
  if (state(rank) == State::kLost) return "is dead";
  const LinkHealth health = network_->health(link(rank));
  if (health.connected) return "is alive but slow";
  return fmt::format("has been silent for {:.1f} s and may be dead", health.silence);
}

Names Seats::vacancies() const {
  Names names;
  for (int rank = 0; rank < size(); ++rank) {
    if (state(rank) == State::kVacant) names.push_back(fmt::format("trainer {}", rank));
  }
  return names;
}

}  // namespace cleave
