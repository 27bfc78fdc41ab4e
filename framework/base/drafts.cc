#include "framework/base/drafts.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include "framework/base/error.h"
#include "framework/base/file.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = ".cleave-drafts.";

void upload(const fs::path& draft, const fs::path& path) {
  constexpr int64_t kPieceBytes = 1 << 20;
  const File from = File::open(draft);
  const int64_t size = from.size();
  File to = File::create(path, size);
  std::vector<std::byte> piece;
  for (int64_t offset = 0; offset < size; offset += kPieceBytes) {
    piece.resize(std::min(kPieceBytes, size - offset));
    from.read(offset, piece);
    to.write(offset, piece);
  }
  to.sync_and_close();
}

}  // namespace

// A subfolder belongs to whoever has locked the file in it that has the subfolder's own name.
// The lock is on a file, since NFS shows other hosts no lock on a folder.
class Drafts::Claim {
 public:
  explicit Claim(fs::path subfolder) : path(std::move(subfolder)) {
    try {
      // An earlier owner may have removed the file after it was opened here.
      File& lock = lock_.emplace(File::open_to_lock(path / path.filename()));
      is_free_ = lock.lock(File::Lock::kExclusive) && lock.is_at_path();
      removes_ = is_free_ && lock.is_locked();
    } catch (const Error& error) {
      failure_ = error.what();
    }
  }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  // The lock goes last, so that this cannot remove what the subfolder's next owner writes.
  ~Claim() {
    std::error_code ignored;
    if (removes_) {
      for (const fs::path& file : entries_of(path)) {
        if (file != lock_->path()) fs::remove(file, ignored);
      }
      fs::remove(lock_->path(), ignored);
    }
    lock_.reset();
    if (removes_) fs::remove(path, ignored);
  }

  // Makes the subfolder, and waits until it is this caller's.
  static std::unique_ptr<Claim> make(const fs::path& folder, std::string_view suffix) {
    const fs::path subfolder = folder / fmt::format("{}{}", kPrefix, suffix);
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    for (int failures = 0; std::chrono::steady_clock::now() < deadline;) {
      if (::mkdir(subfolder.c_str(), ACCESSPERMS) != 0 && errno != EEXIST) {
        fail("cannot write to {}: {}", folder.string(), std::generic_category().message(errno));
      }
      auto claim = std::make_unique<Claim>(subfolder);
      // Another process can remove the subfolder just as it is made, but not time after time.
      constexpr int kMostFailures = 100;
      if (!claim->failure_.empty() && ++failures == kMostFailures) throw Error(claim->failure_);
      if (claim->is_free_) {
        claim->removes_ = true;
        return claim;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    fail("another process has held {} for over a minute", subfolder.string());
  }

  fs::path path;

 private:
  std::optional<File> lock_;
  std::string failure_;
  bool is_free_ = false;
  bool removes_ = false;
};

Drafts::Drafts(fs::path folder) : folder_(folder.empty() ? "." : std::move(folder)) {
  const fs::path place = is_remote(folder_) ? fs::temp_directory_path() : folder_;
  for (const fs::path& child : entries_of(place)) {
    std::error_code ignored;
    if (child.filename().native().starts_with(kPrefix) &&
        fs::is_directory(fs::symlink_status(child, ignored))) {
      const Claim if_abandoned(child);
    }
  }
  own_ = Claim::make(place, unique_suffix());
  if (is_remote(folder_)) fs::permissions(own_->path, fs::perms::owner_all);
}

Drafts::~Drafts() = default;

fs::path Drafts::path_of(const std::string& name) const { return own_->path / name; }

void Drafts::publish(std::span<const std::string> names) const {
  if (is_remote(folder_)) {
    for (const std::string& name : names) upload(path_of(name), folder_ / name);
    return;
  }
  for (const std::string& name : names) File::open(path_of(name)).sync_and_close();
  {
    // Files that belong together must not be mixed with another writer's. Users who share a
    // folder may not be able to open each other's locks.
    const auto turn =
        names.size() > 1 ? Claim::make(folder_, fmt::format("turn-{}", ::getuid())) : nullptr;
    for (const std::string& name : names) {
      std::error_code error;
      fs::rename(path_of(name), folder_ / name, error);
      if (error) fail("could not replace {}: {}", (folder_ / name).string(), error.message());
    }
  }
  sync_folder(folder_);
}

}  // namespace cleave
