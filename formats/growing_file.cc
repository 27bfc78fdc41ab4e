#include "formats/growing_file.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "formats/text.h"
#include "framework/base/error.h"
#include "framework/base/file.h"
#include "framework/base/hash.h"

namespace cleave::data {
namespace {

// Checkpoints hold hashes of so many bytes, so this never changes.
constexpr int64_t kHashedEndBytes = 4096;
constexpr int64_t kLineEndSearchBytes = 1 << 14;
constexpr const char* kLineEnds = "\n\r";

// A log can be rotated between a look and a read, which must not give the new file's bytes.
void read_from(const std::string& path, uint64_t inode, int64_t offset, std::span<char> buffer) {
  File::open(path).read(offset, std::as_writable_bytes(buffer));
  struct stat status{};
  if (!is_remote(path) && (stat(path.c_str(), &status) != 0 || status.st_ino != inode)) {
    fail("{} was renamed or replaced while it was read", path);
  }
}

}  // namespace

GrowingFile::Change GrowingFile::look_at_object(const std::string& listed_version) {
  if (!listed_version.empty() && listed_version == version_) return Change::kNone;
  const std::optional<File> object = File::open_if_there(path_);
  if (!object) return Change::kGone;
  size_ = object->size();
  changed_at_ = looked_at_ - kRest;
  return std::exchange(version_, object->version()) == object->version() ? Change::kNone
                                                                         : Change::kChanged;
}

GrowingFile::Change GrowingFile::look(const std::string& listed_version) {
  looked_at_ = std::chrono::steady_clock::now();
  if (is_remote(path_)) return look_at_object(listed_version);
  using std::chrono::nanoseconds;
  struct stat status{};
  if (stat(path_.c_str(), &status) != 0) {
    if (errno == ENOENT || errno == ENOTDIR) return Change::kGone;
    fail("cannot read {}: {}", path_, std::strerror(errno));
  }
  const nanoseconds modified =
      std::chrono::seconds(status.st_mtim.tv_sec) + nanoseconds(status.st_mtim.tv_nsec);
  if (modified == modified_ && status.st_size == size_ && status.st_ino == inode_)
    return Change::kNone;
  // The file's time may be by another host's clock, so it counts only for the time before we
  // looked.
  const nanoseconds age = modified_ == nanoseconds::min()
                              ? std::chrono::system_clock::now().time_since_epoch() - modified
                              : nanoseconds(0);
  changed_at_ = looked_at_ - std::clamp<nanoseconds>(age, nanoseconds(0), kRest);
  modified_ = modified;
  size_ = status.st_size;
  inode_ = status.st_ino;
  return Change::kChanged;
}

bool GrowingFile::has_rested(std::chrono::seconds time) const {
  return looked_at_ >= changed_at_ + time;
}

bool GrowingFile::is_still_at_rest() const {
  return has_rested() && GrowingFile(*this).look() == Change::kNone;
}

bool GrowingFile::may_explain_an_error() const { return !is_still_at_rest(); }

std::string GrowingFile::bytes_between(int64_t first, int64_t end) const {
  first = std::max<int64_t>(first, 0);
  std::string bytes(std::max<int64_t>(std::min(end, size_) - first, 0), '\0');
  read_from(path_, inode_, first, bytes);
  return bytes;
}

bool GrowingFile::is_plain_text() const { return starts_plain_text(bytes_between(0, 16)); }

int64_t GrowingFile::readable_bytes() const {
  if (is_remote(path_) || is_still_at_rest() || !is_plain_text()) return size_;
  // A CR at the very end may be the first half of a CRLF.
  int64_t end = size_ - (bytes_between(size_ - 1, size_) == "\r" ? 1 : 0);
  while (end > 0) {
    const std::string bytes = bytes_between(end - kLineEndSearchBytes, end);
    end -= std::ssize(bytes);
    if (const size_t last = bytes.find_last_of(kLineEnds); last != kNone) {
      // In UTF-16, a zero byte can be the rest of the line's end.
      const int64_t next = end + static_cast<int64_t>(last) + 1;
      return next +
             (next % 2 == 1 && bytes_between(next, next + 1) == std::string(1, '\0') ? 1 : 0);
    }
  }
  return 0;
}

bool GrowingFile::is_within_line(int64_t place) const {
  const std::string around = bytes_between(place - 1, place + 1);
  return around.size() == 2 && around[0] != '\0' && around.find_first_of(kLineEnds) == kNone;
}

uint64_t GrowingFile::hash_before(int64_t place) const {
  return hash_bytes(bytes_between(place - kHashedEndBytes, place));
}

Source GrowingFile::source(std::shared_ptr<const int64_t> end) const {
  Source source = file_source(path_);
  if (is_remote(path_) || !is_plain_text()) return source;
  source.grows = true;
  // The file is open only within a read, so that any number of readers can wait for more.
  const ReadAt read_at = [path = path_, inode = inode_, end = std::move(end)](
                             int64_t offset, std::span<char> buffer) {
    buffer = buffer.first(std::clamp<int64_t>(*end - offset, 0, std::ssize(buffer)));
    if (!buffer.empty()) read_from(path, inode, offset, buffer);
    return buffer.size();
  };
  source.open = [read_at](const Opening&) { return stored(read_at); };
  return source;
}

}  // namespace cleave::data
