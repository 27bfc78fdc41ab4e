#include "framework/base/file.h"

#include <algorithm>
#include <random>
#include <utility>

#include "framework/base/error.h"
#include "framework/base/storage.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

const Storage& storage_of(const fs::path& path) {
  return is_remote(path) ? s3_storage() : local_storage();
}

}  // namespace

void FileHandle::refuse() { fail("a file is used for something that it was not opened for"); }

File::File(fs::path path, std::unique_ptr<FileHandle> handle)
    : path_(std::move(path)), handle_(std::move(handle)) {}
File::File(File&& other) noexcept = default;
File::~File() = default;

File File::open(const fs::path& path) {
  return {path, storage_of(path).open(path, Storage::Use::kRead)};
}

std::optional<File> File::open_if_there(const fs::path& path) {
  auto handle = storage_of(path).open(path, Storage::Use::kReadIfThere);
  if (!handle) return std::nullopt;
  return File(path, std::move(handle));
}

File File::open_folder(const fs::path& folder) {
  return {folder, storage_of(folder).open(folder, Storage::Use::kLockFolder)};
}

File File::open_to_lock(const fs::path& path) {
  return {path, storage_of(path).open(path, Storage::Use::kLockFile)};
}

File File::create(const fs::path& path, int64_t bytes) {
  return {path, storage_of(path).create(path, bytes)};
}

int64_t File::size() const { return handle_->size(); }
std::string File::version() const { return handle_->version(); }
void File::read(int64_t offset, std::span<std::byte> bytes) const { handle_->read(offset, bytes); }
void File::write(int64_t offset, std::span<const std::byte> bytes) {
  handle_->write(offset, bytes);
}
bool File::lock(Lock kind, double patience) { return handle_->lock(kind, patience); }
bool File::is_locked() const { return handle_->is_locked(); }
bool File::is_at_path() const { return handle_->is_at_path(); }
void File::sync_and_close() { handle_->sync_and_close(); }

std::string File::read_all(size_t max_bytes) const {
  const auto bytes = static_cast<size_t>(size());
  if (bytes > max_bytes) {
    fail("{} has {} bytes, over the limit of {}", path_.string(), bytes, max_bytes);
  }
  std::string content(bytes, '\0');
  read(0, std::as_writable_bytes(std::span(content)));
  return content;
}

bool is_remote(const fs::path& path) { return path.native().starts_with("s3:/"); }

fs::path absolute_path(const fs::path& path) {
  const std::string& text = path.native();
  const size_t scheme = text.find("://");
  if (!is_remote(path) && scheme != std::string::npos && scheme < text.find('/')) {
    fail("{} is neither a folder nor an s3:// path, and Cleave knows no {}://", text,
         text.substr(0, scheme));
  }
  return storage_of(path).absolute(path);
}

fs::path resolved_path(const fs::path& path) { return storage_of(path).resolved(path); }

bool is_same_path(const fs::path& one, const fs::path& other) {
  std::error_code ignored;
  return is_remote(one) || is_remote(other) ? resolved_path(one) == resolved_path(other)
                                            : fs::equivalent(one, other, ignored);
}

PathKind kind_of(const fs::path& path) { return storage_of(path).kind_of(path); }

std::vector<FolderEntry> list_folder(const fs::path& folder) {
  std::vector<FolderEntry> entries = storage_of(folder).list(folder);
  std::ranges::sort(entries, {}, &FolderEntry::path);
  return entries;
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> paths;
  try {
    for (FolderEntry& entry : list_folder(folder)) paths.push_back(std::move(entry.path));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return paths;
}

std::vector<FolderEntry> entries_matching(const std::string& pattern) {
  std::vector<FolderEntry> entries = storage_of(pattern).match(pattern);
  // glob's own order depends on the locale.
  std::ranges::sort(entries, {},
                    [](const FolderEntry& entry) -> auto& { return entry.path.native(); });
  return entries;
}

void make_folder(const fs::path& folder) { storage_of(folder).make_folder(folder); }
void make_mark(const fs::path& path) { storage_of(path).make_mark(path); }
void check_can_write(const fs::path& folder) { storage_of(folder).check_can_write(folder); }
void sync_folder(const fs::path& folder) { storage_of(folder).sync_folder(folder); }
void remove_path(const fs::path& path) { storage_of(path).remove(path); }

void remove_if_possible(const fs::path& path) {
  try {
    remove_path(path);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

void drop_unfinished_files(const fs::path& folder,
                           absl::FunctionRef<bool(const fs::path&)> is_abandoned) {
  storage_of(folder).drop_unfinished(folder, is_abandoned);
}

std::string read_file(const fs::path& path, size_t max_bytes) {
  return File::open(path).read_all(max_bytes);
}

void replace_file(const fs::path& path, std::string_view content) {
  storage_of(path).replace(path, content, std::nullopt);
}

bool replace_version(const fs::path& path, std::string_view content, const std::string& version) {
  return storage_of(path).replace(path, content, version);
}

void create_file_once(const fs::path& path, std::string_view content) {
  storage_of(path).create_once(path, content);
}

std::string unique_suffix() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace cleave
