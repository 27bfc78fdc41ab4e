#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace cleave {

// An open regular file. Every failure is an Error that names the file and the cause.
class File {
 public:
  enum class Lock : uint8_t { kShared, kExclusive };

  static File open(const std::filesystem::path& path);
  // These two are only for locking. A forked child has no part in the lock on a folder. The second
  // makes the file if it is missing.
  static File open_folder(const std::filesystem::path& folder);
  static File open_to_lock(const std::filesystem::path& path);
  // Fails if the path exists.
  static File create(const std::filesystem::path& path);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] int64_t size() const;
  // Differs once the file has been written to, or replaced.
  [[nodiscard]] std::string version() const;
  // These move all the bytes, or throw.
  void read(int64_t offset, std::span<std::byte> bytes) const;
  void write(int64_t offset, std::span<const std::byte> bytes);
  // Holds an advisory lock until the file is closed. False if another's lock is still in the way
  // after so many seconds; true if the file system has no locks.
  [[nodiscard]] bool lock(Lock kind, double patience = 0);
  [[nodiscard]] bool is_locked() const { return locked_by_ != 0; }
  // False once the path names another file, or none.
  [[nodiscard]] bool is_at_path() const;
  // Once this returns, what was written survives a power cut.
  void sync_and_close();

 private:
  File(std::filesystem::path path, int flags, std::string_view action);
  [[noreturn]] void fail_to(std::string_view action) const;

  friend void sync_folder(const std::filesystem::path& folder);

  std::filesystem::path path_;
  int descriptor_;
  pid_t locked_by_ = 0;
  bool is_folder_ = false;
};

// Those that can be listed: it ignores errors, as clearing up must.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);
// Makes the folder and its parents where they are missing, so that they survive a power cut.
void make_folder(const std::filesystem::path& folder);
// Throws unless files can be written in the folder, once it is made. Makes nothing.
void check_can_write(const std::filesystem::path& folder);
// Makes the folder's new and renamed entries survive a power cut.
void sync_folder(const std::filesystem::path& folder);

std::string read_file(const std::filesystem::path& path, size_t max_bytes);
// Afterwards, even after a crash, the path has either its old content or all of the new.
void replace_file(const std::filesystem::path& path, std::string_view content);

// Sixteen hexadecimal digits that no other call in any process gives.
std::string unique_suffix();

}  // namespace cleave
