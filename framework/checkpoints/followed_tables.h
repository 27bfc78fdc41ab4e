#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "framework/checkpoints/checkpoint_reader.h"
#include "framework/tables/table.h"

namespace cleave {

struct FollowOptions {
  PserverPlace place;  // whose rows it holds
  bool in_bytes = false;
  std::optional<int64_t> memory_limit;
  Spill* spill = nullptr;
};

// A program's tables as one save has them, to be read. They share their rows with those of the save
// before, and keep what differs in patches, so that both can be read at once. Only the deltas in
// between are read, if there are such. Whatever is read has passed its checksum.
class FollowedTables {
 public:
  // The program must outlive it. Tables that spill share nothing.
  FollowedTables(const Program& program, const CheckpointReader& save, const FollowOptions& options,
                 const FollowedTables* before);

  [[nodiscard]] Table& at(const std::string& name) const;
  // Once those before are read no more, and before any later ones are made.
  void absorb_patches() const;

 private:
  class Room;

  // For each of those pservers. Nothing unless all of them follow from this.
  [[nodiscard]] std::vector<SavedRows> changes_until(const CheckpointReader& newer,
                                                     const std::string& name,
                                                     std::span<const int> pservers) const;
  // Null if some rows must go, which needs stamps, and the table has none.
  [[nodiscard]] std::unique_ptr<Table::Patch> patch_to(const CheckpointReader& newer,
                                                       const std::string& name, Room& room) const;

  FollowOptions options_;
  // Where the save is in each pserver's chain.
  std::vector<std::pair<std::string, int64_t>> places_;
  std::map<std::string, std::unique_ptr<Table>> tables_;
};

}  // namespace cleave
