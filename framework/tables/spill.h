#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "framework/tables/disk.h"

namespace cleave {

// Keeps some tables within a memory limit together, by moving their least useful rows to a disk.
// A call on one of them can move the rows of any, so only one may be in use at a time, except that
// reads take turns by themselves. It must outlive them.
class Spill {
 public:
  class Member {
   public:
    virtual ~Member() = default;

    [[nodiscard]] virtual int64_t bytes() const = 0;
    [[nodiscard]] virtual bool has_rows_in_memory() const = 0;
    // Moves a few rows out. Returns true once the calls have come round to all its rows.
    virtual bool shed() = 0;
  };

  // With no limit, so many processes share half of the memory that is free. Throws if the folder
  // cannot be used.
  Spill(const std::filesystem::path& folder, std::optional<int64_t> limit, int processes = 1);

  [[nodiscard]] Disk& disk() { return disk_; }
  [[nodiscard]] int64_t limit() const { return limit_; }
  [[nodiscard]] std::mutex& mutex() { return mutex_; }

  void add(Member& member) { members_.push_back(&member); }
  void remove(Member& member) { std::erase(members_, &member); }

  // For so many more bytes. Returns whether any row has moved. If it fails, all rows stay where
  // they are, so that the steps under way can finish and the job can save.
  bool make_room(int64_t more);
  // Why the tables must stop growing, or nothing. Thread-safe.
  [[nodiscard]] std::string failure() const { return has_failed_ ? failure_ : ""; }
  // Throws that.
  void check() const;

 private:
  [[nodiscard]] int64_t bytes() const;

  Disk disk_;
  int64_t limit_;
  std::mutex mutex_;
  std::vector<Member*> members_;
  size_t turn_ = 0;
  std::string failure_;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace cleave
