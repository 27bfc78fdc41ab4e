#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Files on a file system, or as s3://bucket/key in an object store. Every failure is an Error that
// names the file and the cause.
namespace cleave {

class FileHandle;

// An open regular file.
class File {
 public:
  enum class Lock : uint8_t { kShared, kExclusive };

  static File open(const std::filesystem::path& path);
  static std::optional<File> open_if_there(const std::filesystem::path& path);
  // These two are only for locking. A forked child has no part in the lock on a folder. On a file
  // system, the second makes the file if it is missing.
  static File open_folder(const std::filesystem::path& folder);
  static File open_to_lock(const std::filesystem::path& path);
  // The path must be new, and each byte is to be written once. An object appears only with
  // sync_and_close, and one of over 80 GB needs its size to be given here.
  static File create(const std::filesystem::path& path, int64_t bytes = 0);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] int64_t size() const;
  // Differs once the file has been written to, or replaced. An object's is the same on every host.
  [[nodiscard]] std::string version() const;
  // These move all the bytes, or throw.
  void read(int64_t offset, std::span<std::byte> bytes) const;
  void write(int64_t offset, std::span<const std::byte> bytes);
  [[nodiscard]] std::string read_all(size_t max_bytes) const;
  // Holds an advisory lock until the file is closed. False if another's lock is still in the way
  // after so many seconds; true if the file system has no locks, or the store cannot be written to.
  // In a store, any patience also waits until the lock of a process that has died runs out.
  [[nodiscard]] bool lock(Lock kind, double patience = 0);
  [[nodiscard]] bool is_locked() const;
  // False once the path names another file, or none; in a store, once the lock has run out.
  [[nodiscard]] bool is_at_path() const;
  // Once this returns, what was written survives a power cut.
  void sync_and_close();

 private:
  File(std::filesystem::path path, std::unique_ptr<FileHandle> handle);

  std::filesystem::path path_;
  std::unique_ptr<FileHandle> handle_;
};

// Whether it is in an object store. s3:/bucket counts, since libraries for paths drop a slash.
bool is_remote(const std::filesystem::path& path);
// Refuses a URL of any other kind.
std::filesystem::path absolute_path(const std::filesystem::path& path);
// Absolute, and without links or dots. It need not exist.
std::filesystem::path resolved_path(const std::filesystem::path& path);
// Also through a second mount of a folder.
bool is_same_path(const std::filesystem::path& one, const std::filesystem::path& other);

// Links are followed. A store has a folder while some object is in it.
enum class PathKind : uint8_t { kMissing, kFile, kFolder, kOther };
PathKind kind_of(const std::filesystem::path& path);
inline bool is_there(const std::filesystem::path& path) {
  return kind_of(path) != PathKind::kMissing;
}

struct FolderEntry {
  std::filesystem::path path;
  PathKind kind;
  std::string version;  // as File has it, where a listing tells
};
// In sorted order. A folder that is missing has none.
std::vector<FolderEntry> list_folder(const std::filesystem::path& folder);
// The same, but it ignores errors, as clearing up must.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);
// What a glob pattern matches, in sorted order.
std::vector<FolderEntry> entries_matching(const std::string& pattern);

// Makes the folder and its parents where they are missing, so that they survive a power cut.
void make_folder(const std::filesystem::path& folder);
// Makes an entry that holds nothing, in a folder that exists: an empty folder, or an empty object.
void make_mark(const std::filesystem::path& path);
// Throws unless files can be written in the folder, once it is made. Leaves nothing.
void check_can_write(const std::filesystem::path& folder);
// Makes the folder's new and renamed entries survive a power cut.
void sync_folder(const std::filesystem::path& folder);

// A file or an empty folder, which need not exist. The second ignores errors.
void remove_path(const std::filesystem::path& path);
void remove_if_possible(const std::filesystem::path& path);
// Frees what a store holds, unseen, of files within the folder whose writers died.
void drop_unfinished_files(const std::filesystem::path& folder,
                           absl::FunctionRef<bool(const std::filesystem::path&)> is_abandoned);

std::string read_file(const std::filesystem::path& path, size_t max_bytes);
// Afterwards, even after a crash, the path has either its old content or all of the new.
void replace_file(const std::filesystem::path& path, std::string_view content);
// The same for the holder of a lock that keeps other writers out. Since a lock in a store can run
// out, this is false there, and changes nothing, unless the file still has that version. An empty
// one means no file.
[[nodiscard]] bool replace_version(const std::filesystem::path& path, std::string_view content,
                                   const std::string& version);

// Makes a file with all of this content at once, unless there is one. Of several processes that
// try, also on several hosts, one succeeds.
void create_file_once(const std::filesystem::path& path, std::string_view content);

// Sixteen hexadecimal digits that no other call in any process gives.
std::string unique_suffix();

}  // namespace cleave
