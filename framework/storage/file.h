#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace cleave {

// An open regular file. Every failure is an Error that names the file and the cause.
class File {
 public:
  static File open(const std::filesystem::path& path);
  // Keeps others who lock this folder waiting until the result is destroyed, where the file system
  // has such locks.
  static File lock_folder(const std::filesystem::path& folder);
  // Fails if the path exists.
  static File create(const std::filesystem::path& path);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] int64_t size() const;
  // These move all the bytes, or throw.
  void read(int64_t offset, std::span<std::byte> bytes) const;
  void write(int64_t offset, std::span<const std::byte> bytes);
  // Once this returns, what was written survives a power cut.
  void sync_and_close();

 private:
  File(std::filesystem::path path, int flags, std::string_view action);
  [[noreturn]] void fail_to(std::string_view action) const;

  friend void sync_folder(const std::filesystem::path& folder);

  std::filesystem::path path_;
  int descriptor_;
};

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
