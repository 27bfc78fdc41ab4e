#include <absl/strings/ascii.h>
#include <fnmatch.h>

#include <algorithm>

#include "framework/base/s3/lease.h"
#include "framework/base/s3/object_reader.h"
#include "framework/base/s3/object_writer.h"
#include "framework/base/storage.h"

namespace cleave {
namespace s3 {
namespace {

// The parts of s3://bucket/key, without dots and spare slashes.
struct Location {
  explicit Location(const std::filesystem::path& path) {
    std::vector<std::string> names;
    for (const std::filesystem::path& name :
         std::filesystem::path(path.native().substr(3)).relative_path()) {
      if (name == ".." && names.size() <= 1) fail("{} leads out of its bucket", path.string());
      if (name == "..") names.pop_back();
      if (name != ".." && name != "." && !name.empty()) names.push_back(name);
    }
    const auto fits_bucket = [](char c) {
      return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
    };
    // The path is not quoted, since what is wrong with it may be a password.
    if (names.empty() || !std::ranges::all_of(names[0], fits_bucket))
      fail("an s3:// path starts with a bucket's name, of letters, digits, dots and dashes");
    bucket = names[0];
    for (size_t i = 1; i < names.size(); ++i) key += i == 1 ? names[i] : "/" + names[i];
  }

  // What the keys start with, if this is a folder.
  [[nodiscard]] std::string prefix() const { return key.empty() ? "" : key + "/"; }
  [[nodiscard]] std::string text() const {
    return fmt::format("s3://{}{}{}", bucket, key.empty() ? "" : "/", key);
  }

  std::string bucket;
  std::string key;
};

class S3Storage final : public Storage {
 public:
  [[nodiscard]] std::unique_ptr<FileHandle> open(const Path& path, Use use) const override {
    const Location at(path);
    const Bucket bucket(at.bucket);
    if (use == Use::kLockFolder) return std::make_unique<Lease>(bucket, at.prefix());
    if (use == Use::kLockFile) return std::make_unique<Lease>(bucket, object_key(at));
    std::unique_ptr<FileHandle> object = open_object(bucket, object_key(at));
    if (!object && use == Use::kRead) fail("could not open {}: there is no such object", at.text());
    return object;
  }

  [[nodiscard]] std::unique_ptr<FileHandle> create(const Path& path, int64_t bytes) const override {
    const Location at(path);
    return create_object(Bucket(at.bucket), object_key(at), bytes);
  }

  bool replace(const Path& path, std::string_view content,
               const std::optional<std::string>& version) const override {
    const Location at(path);
    if (version) return Bucket(at.bucket).put_if(object_key(at), content, *version);
    const auto object = create(path, std::ssize(content));
    object->write(0, std::as_bytes(std::span(content)));
    object->sync_and_close();
    return true;
  }

  void create_once(const Path& path, std::string_view content) const override {
    replace(path, content, "");
  }

  void remove(const Path& path) const override {
    const Location at(path);
    Bucket(at.bucket).remove(object_key(at));
  }

  [[nodiscard]] PathKind kind_of(const Path& path) const override {
    const Location at(path);
    const Bucket bucket(at.bucket);
    if (!at.key.empty() && bucket.get(at.key, 0, 1)) return PathKind::kFile;
    return bucket.has_any(at.prefix()) || at.key.empty() ? PathKind::kFolder : PathKind::kMissing;
  }

  [[nodiscard]] std::vector<FolderEntry> list(const Path& folder) const override {
    return list_starting_with(folder, "");
  }

  [[nodiscard]] std::vector<FolderEntry> match(const std::string& pattern) const override {
    const Location at(pattern);
    std::vector<FolderEntry> found{{"s3://" + at.bucket, PathKind::kFolder}};
    bool is_listed = true;
    for (const Path& part : Path(at.key)) {
      const size_t wildcard = part.native().find_first_of("*?[\\");
      is_listed = wildcard != std::string::npos;
      for (const FolderEntry& folder : std::exchange(found, {})) {
        if (folder.kind != PathKind::kFolder) continue;
        if (!is_listed) {
          found.push_back({folder.path / part, PathKind::kFolder});
          continue;
        }
        for (auto& entry : list_starting_with(folder.path, part.native().substr(0, wildcard))) {
          if (::fnmatch(part.c_str(), entry.path.filename().c_str(), FNM_PERIOD) == 0)
            found.push_back(std::move(entry));
        }
      }
    }
    if (is_listed) return found;
    for (FolderEntry& entry : found) entry.kind = kind_of(entry.path);
    std::erase_if(found, [](const FolderEntry& entry) { return entry.kind == PathKind::kMissing; });
    return found;
  }

  [[nodiscard]] Path absolute(const Path& path) const override { return Location(path).text(); }
  [[nodiscard]] Path resolved(const Path& path) const override { return absolute(path); }

  // A folder is only the start of some keys, and an object is durable once it is there.
  void make_folder(const Path& /*folder*/) const override {}
  void sync_folder(const Path& /*folder*/) const override {}
  void make_mark(const Path& path) const override { replace(path, "", std::nullopt); }

  void check_can_write(const Path& folder) const override {
    const Location at(folder);
    const Bucket bucket(at.bucket);
    const std::string probe = fmt::format("{}.probe-{}", at.prefix(), unique_suffix());
    bucket.put(probe, "first");
    const bool is_ignored =
        bucket.put_if(probe, "second", "") || bucket.put_if(probe, "third", "\"0\"");
    bucket.remove(probe);
    if (is_ignored) {
      fail("cannot write to {}: the store ignores the conditions of a put, which commits need",
           at.text());
    }
  }

  void drop_unfinished(const Path& folder,
                       absl::FunctionRef<bool(const Path&)> is_abandoned) const override {
    const Location at(folder);
    const Bucket bucket(at.bucket);
    for (const Upload& upload : bucket.uploads(at.prefix())) {
      if (is_abandoned(bucket.path_of(upload.key))) bucket.abort_upload(upload);
    }
  }

 private:
  // A request without a key would be about the bucket itself.
  static const std::string& object_key(const Location& at) {
    if (at.key.empty()) fail("{} is a bucket, not a file", at.text());
    return at.key;
  }

  static std::vector<FolderEntry> list_starting_with(const Path& folder, const std::string& start) {
    const Location at(folder);
    const std::string prefix = at.prefix();
    const Listing listing = Bucket(at.bucket).list(prefix + start);
    std::vector<FolderEntry> entries;
    const auto add = [&](const std::string& key, PathKind kind, const std::string& etag = {}) {
      if (key == prefix) return;  // as consoles mark a folder
      std::string name = key.starts_with(prefix) ? key.substr(prefix.size()) : "";
      if (name.ends_with('/')) name.pop_back();
      if (name.empty() || name == "." || name == ".." || name.find('/') != std::string::npos)
        fail("{} holds the key '{}', which no path can name", at.text(), key);
      entries.push_back({folder / name, kind, etag});
    };
    for (const Listing::Object& object : listing.objects)
      add(object.key, PathKind::kFile, object.etag);
    for (const std::string& inner : listing.folders) add(inner, PathKind::kFolder);
    return entries;
  }
};

}  // namespace
}  // namespace s3

const Storage& s3_storage() {
  static const auto* const storage = new s3::S3Storage;  // outlives the objects that end at exit
  return *storage;
}

}  // namespace cleave
