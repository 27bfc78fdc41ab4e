#include "rpc/cluster/membership.h"

#include <fmt/core.h>

#include <algorithm>

namespace cleave {

int Membership::count(MemberState state) const {
  return static_cast<int>(std::ranges::count(members_, state, &Member::state));
}

std::optional<int> Membership::rank_on(Link link) const {
  const auto member = std::ranges::find(members_, link, &Member::link);
  return member == members_.end() ? std::nullopt : std::optional<int>(member - members_.begin());
}

void Membership::give_up(int rank, MemberState state) {
  network_->close(members_[rank].link);
  members_[rank] = {.state = state};
}

void Membership::send_to_all(const Message& message) {
  for (const Member& member : members_) {
    if (member.state == MemberState::kPresent) network_->send(member.link, message);
  }
}

std::string Membership::condition(int rank) const {
  if (state(rank) == MemberState::kAwaited) return "never came";
  if (state(rank) == MemberState::kLeft) return "has left";
  if (state(rank) == MemberState::kLost) return "is dead";
  const LinkHealth health = network_->health(link(rank));
  if (health.connected) return "is alive but slow";
  return fmt::format("has been silent for {:.1f} s and may be dead", health.silence);
}

Names Membership::awaited() const {
  Names names;
  for (int rank = 0; rank < size(); ++rank) {
    if (state(rank) == MemberState::kAwaited) names.push_back(fmt::format("trainer {}", rank));
  }
  return names;
}

}  // namespace cleave
