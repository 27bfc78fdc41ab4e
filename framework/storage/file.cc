#include "framework/storage/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <random>
#include <system_error>
#include <thread>
#include <utility>

#include "framework/base/error.h"

namespace cleave {

File::File(std::filesystem::path path, int flags, std::string_view action)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, DEFFILEMODE)) {
  if (descriptor_ < 0) fail_to(action);
}

File File::open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  File file(path, O_RDONLY | O_NONBLOCK, "open");
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) fail("{} is not a file", path.string());
  return file;
}

File File::lock_folder(const std::filesystem::path& folder) {
  File file(folder, O_RDONLY | O_DIRECTORY, "open");
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (::flock(file.descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (std::chrono::steady_clock::now() > deadline) {
      fail("another process has been saving to {} for over a minute", folder.string());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return file;
}

File File::create(const std::filesystem::path& path) {
  return {path, O_WRONLY | O_CREAT | O_EXCL, "create"};
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void File::fail_to(std::string_view action) const {
  const std::string cause = std::generic_category().message(errno);
  fail("could not {} {}: {}", action, path_.string(), cause);
}

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_to("read");
  return status.st_size;
}

void File::read(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("read");
    if (count == 0) fail("{} is cut short", path_.string());
    bytes = bytes.subspan(count);
    offset += count;
  }
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the file.
void File::write(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("write");
    // Lets the disk work while the caller prepares more. Any failure shows again when syncing.
    ::sync_file_range(descriptor_, offset, count, SYNC_FILE_RANGE_WRITE);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void File::sync_and_close() {
  if (::fsync(descriptor_) != 0) fail_to("sync");
  if (::close(std::exchange(descriptor_, -1)) != 0) fail_to("close");
}

void make_folder(const std::filesystem::path& folder) {
  std::error_code error;
  if (folder.empty() || std::filesystem::is_directory(folder, error)) return;
  if (folder.has_relative_path()) make_folder(folder.parent_path());
  std::filesystem::create_directory(folder, error);
  if (error) fail("could not make the folder {}: {}", folder.string(), error.message());
  sync_folder(folder.parent_path());
}

void check_can_write(const std::filesystem::path& folder) {
  std::filesystem::path nearest = std::filesystem::absolute(folder);
  while (::access((nearest / ".").c_str(), W_OK) != 0) {
    if (errno != ENOENT) {
      const std::string cause = std::generic_category().message(errno);
      fail("cannot write to {}: {}", folder.string(), cause);
    }
    nearest = nearest.parent_path();
  }
}

void sync_folder(const std::filesystem::path& folder) {
  const File file(folder.empty() ? "." : folder, O_RDONLY | O_DIRECTORY, "open");
  // EINVAL is how a file system says that it does not sync folders.
  if (::fsync(file.descriptor_) != 0 && errno != EINVAL) file.fail_to("sync");
}

std::string read_file(const std::filesystem::path& path, size_t max_bytes) {
  const File file = File::open(path);
  const auto size = static_cast<size_t>(file.size());
  if (size > max_bytes) {
    fail("{} has {} bytes, over the limit of {}", path.string(), size, max_bytes);
  }
  std::string content(size, '\0');
  file.read(0, std::as_writable_bytes(std::span(content)));
  return content;
}

void replace_file(const std::filesystem::path& path, std::string_view content) {
  const std::filesystem::path draft = fmt::format("{}.{}.tmp", path.string(), unique_suffix());
  std::error_code error;
  try {
    File file = File::create(draft);
    file.write(0, std::as_bytes(std::span(content)));
    file.sync_and_close();
    std::filesystem::rename(draft, path, error);
    if (error) fail("could not replace {}: {}", path.string(), error.message());
  } catch (const Error&) {
    std::filesystem::remove(draft, error);
    throw;
  }
  sync_folder(path.parent_path());
}

std::string unique_suffix() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace cleave
