#pragma once

#include <array>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "framework/ir/attrs.h"
#include "rpc/link/network.h"
#include "rpc/wire/archive.h"

namespace cleave {

enum class MemberState : uint8_t { kAwaited, kPresent, kLeft, kLost };

// A job's trainer processes, as one pserver knows them.
class Membership {
 public:
  explicit Membership(Network& network) : network_(&network) {}

  // 0 until the first trainer says how many there are.
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  void resize(int size);

  [[nodiscard]] MemberState state(int rank) const { return members_[rank].state; }
  [[nodiscard]] int count(MemberState state) const { return counts_[static_cast<size_t>(state)]; }
  [[nodiscard]] Link link(int rank) const { return members_[rank].link; }
  [[nodiscard]] uint64_t incarnation(int rank) const { return members_[rank].incarnation; }
  [[nodiscard]] std::optional<int> rank_on(Link link) const;

  // A trainer that has taken a dead one's rank and pushed nothing yet. The job does not need it.
  [[nodiscard]] bool is_newcomer(int rank) const { return members_[rank].newcomer; }

  void take(int rank, Link link, uint64_t incarnation);
  void note_push(int rank) { members_[rank].newcomer = false; }
  // Closes the link.
  void give_up(int rank, MemberState state);
  void send_to_all(const Message& message);

  // "is alive but slow", "never came" and so on.
  [[nodiscard]] std::string condition(int rank) const;
  // "trainer 1", for each that has not come.
  [[nodiscard]] Names awaited() const;
  void transfer(Archive& archive) { archive(members_, counts_, ranks_); }

 private:
  struct Member {
    void transfer(Archive& archive) { archive(state, link, newcomer, incarnation); }

    MemberState state = MemberState::kAwaited;
    Link link = 0;
    bool newcomer = false;
    uint64_t incarnation = 0;
  };

  void set(int rank, const Member& member);

  Network* network_;
  std::vector<Member> members_;
  std::array<int, 4> counts_{};  // by state
  std::unordered_map<Link, int> ranks_;
};

}  // namespace cleave
