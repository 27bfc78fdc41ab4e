#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <mutex>
#include <set>
#include <system_error>
#include <thread>
#include <utility>

#include "framework/base/error.h"
#include "framework/base/storage.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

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

class LocalFile final : public FileHandle {
 public:
  LocalFile(fs::path path, int flags, std::string_view action = "open")
      : path_(std::move(path)),
        descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, DEFFILEMODE)),
        is_folder_((flags & O_DIRECTORY) != 0) {
    if (descriptor_ < 0) fail_to(action);
    if (is_folder_) OpenFolders::add(descriptor_);
  }
  LocalFile(const LocalFile&) = delete;
  LocalFile& operator=(const LocalFile&) = delete;

  ~LocalFile() override {
    if (is_folder_ && !OpenFolders::remove(descriptor_)) return;
    // A forked child shares the lock, and would hold it past the close.
    if (locked_by_ != 0 && locked_by_ == ::getpid()) ::flock(descriptor_, LOCK_UN);
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  [[nodiscard]] int64_t size() const override { return status().st_size; }

  [[nodiscard]] std::string version() const override {
    const struct stat own = status();
    return fmt::format("{} {} {}.{}", own.st_ino, own.st_size, own.st_ctim.tv_sec,
                       own.st_ctim.tv_nsec);
  }

  void read(int64_t offset, std::span<std::byte> bytes) const override {
    while (!bytes.empty()) {
      const ssize_t count = ::pread(descriptor_, bytes.data(), bytes.size(), offset);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) fail_to("read");
      if (count == 0) fail("{} is cut short", path_.string());
      bytes = bytes.subspan(count);
      offset += count;
    }
  }

  void write(int64_t offset, std::span<const std::byte> bytes) override {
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

  bool lock(File::Lock kind, double patience) override {
    const auto deadline =
        std::chrono::steady_clock::now() + std::chrono::duration<double>(patience);
    const int operation = (kind == File::Lock::kShared ? LOCK_SH : LOCK_EX) | LOCK_NB;
    while (::flock(descriptor_, operation) != 0) {
      if (errno != EWOULDBLOCK) return errno != ESTALE;
      if (std::chrono::steady_clock::now() >= deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    locked_by_ = ::getpid();
    return true;
  }

  [[nodiscard]] bool is_locked() const override { return locked_by_ != 0; }

  [[nodiscard]] bool is_at_path() const override {
    struct stat own{};
    struct stat named{};
    return ::fstat(descriptor_, &own) == 0 && ::stat(path_.c_str(), &named) == 0 &&
           own.st_dev == named.st_dev && own.st_ino == named.st_ino;
  }

  void sync() const {
    // EINVAL is how a file system says that it does not sync folders.
    if (::fsync(descriptor_) != 0 && (!is_folder_ || errno != EINVAL)) fail_to("sync");
  }

  void sync_and_close() override {
    sync();
    if (::close(std::exchange(descriptor_, -1)) != 0) fail_to("close");
  }

 private:
  [[noreturn]] void fail_to(std::string_view action) const {
    const std::string cause = std::generic_category().message(errno);
    fail("could not {} {}: {}", action, path_.string(), cause);
  }

  [[nodiscard]] struct stat status() const {
    struct stat own{};
    if (::fstat(descriptor_, &own) != 0) fail_to("read");
    return own;
  }

  fs::path path_;
  int descriptor_;
  bool is_folder_;
  pid_t locked_by_ = 0;
};

void check_was_read(const fs::path& path, const std::error_code& error) {
  if (error) fail("cannot read {}: {}", path.string(), error.message());
}

class LocalStorage final : public Storage {
 public:
  [[nodiscard]] std::unique_ptr<FileHandle> open(const Path& path, Use use) const override {
    if (use == Use::kLockFolder) return std::make_unique<LocalFile>(path, O_RDONLY | O_DIRECTORY);
    // NFS gives an exclusive lock only on a file that is open for writing.
    if (use == Use::kLockFile)
      return std::make_unique<LocalFile>(path, O_RDWR | O_CREAT | O_NOFOLLOW);
    std::error_code ignored;
    if (use == Use::kReadIfThere &&
        fs::symlink_status(path, ignored).type() == fs::file_type::not_found) {
      return nullptr;
    }
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    auto file = std::make_unique<LocalFile>(path, O_RDONLY | O_NONBLOCK);
    if (!fs::is_regular_file(path, ignored)) fail("{} is not a file", path.string());
    return file;
  }

  [[nodiscard]] std::unique_ptr<FileHandle> create(const Path& path,
                                                   int64_t /*bytes*/) const override {
    return std::make_unique<LocalFile>(path, O_WRONLY | O_CREAT | O_EXCL, "create");
  }

  bool replace(const Path& path, std::string_view content,
               const std::optional<std::string>& /*version*/) const override {
    publish(path, content,
            [&](const Path& draft, std::error_code& error) { fs::rename(draft, path, error); });
    sync_folder(path.parent_path());
    return true;
  }

  void create_once(const Path& path, std::string_view content) const override {
    publish(path, content, [&](const Path& draft, std::error_code& error) {
      fs::create_hard_link(draft, path, error);
      if (error == std::errc::file_exists) error.clear();
      remove_if_possible(draft);
    });
  }

  // `name` gives a whole draft that path.
  void publish(const Path& path, std::string_view content, const auto& name) const {
    const Path draft = fmt::format("{}.{}.tmp", path.string(), unique_suffix());
    try {
      const auto file = create(draft, std::ssize(content));
      file->write(0, std::as_bytes(std::span(content)));
      file->sync_and_close();
      std::error_code error;
      name(draft, error);
      if (error) fail("could not replace {}: {}", path.string(), error.message());
    } catch (const Error&) {
      remove_if_possible(draft);
      throw;
    }
  }

  void remove(const Path& path) const override {
    std::error_code error;
    fs::remove(path, error);
    if (error) fail("could not remove {}: {}", path.string(), error.message());
  }

  [[nodiscard]] PathKind kind_of(const Path& path) const override {
    std::error_code error;
    const fs::file_type type = fs::status(path, error).type();
    if (type == fs::file_type::not_found) return PathKind::kMissing;
    check_was_read(path, error);
    if (type == fs::file_type::directory) return PathKind::kFolder;
    return type == fs::file_type::regular ? PathKind::kFile : PathKind::kOther;
  }

  [[nodiscard]] std::vector<FolderEntry> list(const Path& folder) const override {
    std::vector<FolderEntry> entries;
    std::error_code error;
    fs::directory_iterator at(folder, error);
    for (; !error && at != fs::directory_iterator(); at.increment(error)) {
      std::error_code ignored;
      const PathKind otherwise = at->is_directory(ignored) ? PathKind::kFolder : PathKind::kOther;
      entries.push_back({at->path(), at->is_regular_file(ignored) ? PathKind::kFile : otherwise});
    }
    if (error != std::errc::no_such_file_or_directory) check_was_read(folder, error);
    return entries;
  }

  [[nodiscard]] std::vector<FolderEntry> match(const std::string& pattern) const override {
    glob_t result{};
    ::glob(pattern.c_str(), GLOB_NOSORT | GLOB_TILDE, nullptr, &result);
    const std::vector<Path> paths(result.gl_pathv, result.gl_pathv + result.gl_pathc);
    ::globfree(&result);
    std::vector<FolderEntry> matches;
    matches.reserve(paths.size());
    for (const Path& path : paths) matches.push_back({path, kind_of(path)});
    return matches;
  }

  [[nodiscard]] Path absolute(const Path& path) const override { return fs::absolute(path); }

  [[nodiscard]] Path resolved(const Path& path) const override {
    std::error_code error;
    Path whole = fs::weakly_canonical(fs::absolute(path), error);
    check_was_read(path, error);
    return whole;
  }

  void make_folder(const Path& folder) const override {
    std::error_code error;
    if (folder.empty() || fs::is_directory(folder, error)) return;
    if (folder.has_relative_path()) make_folder(folder.parent_path());
    make_mark(folder);
    sync_folder(folder.parent_path());
  }

  void make_mark(const Path& path) const override {
    std::error_code error;
    fs::create_directory(path, error);
    if (error) fail("could not make the folder {}: {}", path.string(), error.message());
  }

  void sync_folder(const Path& folder) const override {
    LocalFile(folder.empty() ? "." : folder, O_RDONLY | O_DIRECTORY).sync();
  }

  void check_can_write(const Path& folder) const override {
    Path nearest = fs::absolute(folder);
    while (::access((nearest / ".").c_str(), W_OK) != 0) {
      if (errno != ENOENT) {
        const std::string cause = std::generic_category().message(errno);
        fail("cannot write to {}: {}", folder.string(), cause);
      }
      nearest = nearest.parent_path();
    }
  }

  // A file that was cut short is in its folder's listing like any other.
  void drop_unfinished(const Path& /*folder*/,
                       absl::FunctionRef<bool(const Path&)> /*is_abandoned*/) const override {}
};

}  // namespace

const Storage& local_storage() {
  static const auto* const storage = new LocalStorage;  // outlives the objects that end at exit
  return *storage;
}

}  // namespace cleave
