#include "rpc/cluster/membership.h"

#include <fmt/core.h>

#include <utility>

namespace cleave {

void Membership::resize(int size) {
  counts_[static_cast<size_t>(MemberState::kAwaited)] += size - this->size();
  members_.resize(size);
}

std::optional<int> Membership::rank_on(Link link) const {
  const auto found = ranks_.find(link);
  return found == ranks_.end() ? std::nullopt : std::optional(found->second);
}

void Membership::set(int rank, const Member& member) {
  const Member before = std::exchange(members_[rank], member);
  --counts_[static_cast<size_t>(before.state)];
  ++counts_[static_cast<size_t>(member.state)];
  ranks_.erase(before.link);
  if (member.link != 0) ranks_[member.link] = rank;
}

void Membership::take(int rank, Link link, uint64_t incarnation) {
  set(rank, {MemberState::kPresent, link, state(rank) == MemberState::kLost, incarnation});
}

void Membership::give_up(int rank, MemberState state) {
  network_->close(members_[rank].link);
  set(rank, {.state = state});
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
