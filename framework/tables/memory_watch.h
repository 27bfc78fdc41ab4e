#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace cleave {

inline constexpr const char* kSpillAdvice =
    "With --spill DIR, rows beyond the memory limit go to disk";

// Says when tables must stop growing: at their limit, or before the kernel would kill for memory.
class MemoryWatch {
 public:
  // `root` holds the system's proc and sys folders.
  explicit MemoryWatch(std::optional<int64_t> limit, std::filesystem::path root = "/")
      : limit_(limit), root_(std::move(root)) {}

  // Empty while there is room; else the reason, to follow the name of the process.
  // Cheap enough for every step: it asks the system only when the tables have grown by some MiB.
  // `more` is what the caller is about to add.
  std::string check(int64_t table_bytes, int64_t more = 0);

  // What the machine and the control groups have left for this process.
  [[nodiscard]] int64_t available() const;

 private:
  std::optional<int64_t> limit_;
  std::filesystem::path root_;
  int64_t asked_at_ = 0;  // the tables' size then
};

}  // namespace cleave
