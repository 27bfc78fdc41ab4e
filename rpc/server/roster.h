#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <set>
#include <utility>
#include <vector>

namespace cleave {

// Which trainers are in each of some groups, so that no question about them needs a pass over all.
// `Group` is an enumeration that ends in kCount.
template <typename Group>
class Roster {
 public:
  static constexpr auto kGroups = static_cast<size_t>(Group::kCount);
  using Groups = std::bitset<kGroups>;

  explicit Roster(size_t trainers) : of_trainer_(trainers) {}

  // In order of rank.
  [[nodiscard]] const std::set<int>& operator[](Group group) const {
    return ranks_[static_cast<size_t>(group)];
  }

  void file(int rank, Groups groups) {
    const Groups changed = groups ^ std::exchange(of_trainer_[rank], groups);
    for (size_t group = 0; group < kGroups; ++group) {
      if (!changed[group]) continue;
      groups[group] ? void(ranks_[group].insert(rank)) : void(ranks_[group].erase(rank));
    }
  }

 private:
  std::vector<Groups> of_trainer_;
  std::array<std::set<int>, kGroups> ranks_;
};

}  // namespace cleave
