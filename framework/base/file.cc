#include "framework/base/file.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <mutex>
#include <random>
#include <set>
#include <system_error>
#include <thread>
#include <utility>

#include "framework/base/error.h"

namespace cleave {
namespace {

// A child that outlived a killed job would otherwise keep the next one out of its folder.
class OpenFolders {
 public:
  static void add(int descriptor) {
    const std::scoped_lock lock(all().mutex_);
    all().descriptors_.insert(descriptor);
  }
  // False in a child that has closed it already.
  static bool remove(int descriptor) {
    const std::scoped_lock lock(all().mutex_);
    return all().descriptors_.erase(descriptor) > 0;
  }

 private:
  OpenFolders() {
    ::pthread_atfork([] { all().mutex_.lock(); }, [] { all().mutex_.unlock(); },
                     [] {
                       for (const int descriptor : all().descriptors_) ::close(descriptor);
                       all().descriptors_.clear();
                       all().mutex_.unlock();
                     });
  }
  static OpenFolders& all() {
    static auto* const folders = new OpenFolders;  // outlives the objects that end at exit
    return *folders;
  }

  std::mutex mutex_;
  std::set<int> descriptors_;
};

}  // namespace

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

File File::open_folder(const std::filesystem::path& folder) {
  File file(folder, O_RDONLY | O_DIRECTORY, "open");
  OpenFolders::add(file.descriptor_);
  file.is_folder_ = true;
  return file;
}

// NFS gives an exclusive lock only on a file that is open for writing.
File File::open_to_lock(const std::filesystem::path& path) {
  return {path, O_RDWR | O_CREAT | O_NOFOLLOW, "open"};
}

bool File::lock(Lock kind, double patience) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(patience);
  const int operation = (kind == Lock::kShared ? LOCK_SH : LOCK_EX) | LOCK_NB;
  while (::flock(descriptor_, operation) != 0) {
    if (errno != EWOULDBLOCK) return errno != ESTALE;
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  locked_by_ = ::getpid();
  return true;
}

bool File::is_at_path() const {
  struct stat own{};
  struct stat named{};
  return ::fstat(descriptor_, &own) == 0 && ::stat(path_.c_str(), &named) == 0 &&
         own.st_dev == named.st_dev && own.st_ino == named.st_ino;
}

File File::create(const std::filesystem::path& path) {
  return {path, O_WRONLY | O_CREAT | O_EXCL, "create"};
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      locked_by_(std::exchange(other.locked_by_, 0)),
      is_folder_(std::exchange(other.is_folder_, false)) {}

File::~File() {
  if (is_folder_ && !OpenFolders::remove(descriptor_)) return;
  // A forked child shares the lock, and would hold it past the close.
  if (locked_by_ != 0 && locked_by_ == ::getpid()) ::flock(descriptor_, LOCK_UN);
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

std::string File::version() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_to("read");
  return fmt::format("{} {} {}.{}", status.st_ino, status.st_size, status.st_ctim.tv_sec,
                     status.st_ctim.tv_nsec);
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
    if (count >= 65536) ::sync_file_range(descriptor_, offset, count, SYNC_FILE_RANGE_WRITE);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void File::sync_and_close() {
  if (::fsync(descriptor_) != 0) fail_to("sync");
  if (::close(std::exchange(descriptor_, -1)) != 0) fail_to("close");
}

std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> entries;
  std::error_code error;
  std::filesystem::directory_iterator at(folder, error);
  for (; !error && at != std::filesystem::directory_iterator(); at.increment(error)) {
    entries.push_back(at->path());
  }
  return entries;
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
  const File file = File::open_folder(folder.empty() ? "." : folder);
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
