#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <optional>

#include "framework/base/file.h"

namespace cleave {

// What a File has open. Each kind does only what it was opened for.
class FileHandle {
 public:
  virtual ~FileHandle() = default;

  [[nodiscard]] virtual int64_t size() const { refuse(); }
  [[nodiscard]] virtual std::string version() const { refuse(); }
  virtual void read(int64_t /*offset*/, std::span<std::byte> /*bytes*/) const { refuse(); }
  virtual void write(int64_t /*offset*/, std::span<const std::byte> /*bytes*/) { refuse(); }
  virtual bool lock(File::Lock /*kind*/, double /*patience*/) { refuse(); }
  [[nodiscard]] virtual bool is_locked() const { return false; }
  [[nodiscard]] virtual bool is_at_path() const { refuse(); }
  virtual void sync_and_close() { refuse(); }

 private:
  [[noreturn]] static void refuse();
};

// Where files are kept. The rest of Cleave uses it through file.h, which says what each call does.
class Storage {
 public:
  enum class Use : uint8_t { kRead, kReadIfThere, kLockFile, kLockFolder };
  using Path = std::filesystem::path;

  virtual ~Storage() = default;

  // Null only for kReadIfThere.
  [[nodiscard]] virtual std::unique_ptr<FileHandle> open(const Path& path, Use use) const = 0;
  [[nodiscard]] virtual std::unique_ptr<FileHandle> create(const Path& path,
                                                           int64_t bytes) const = 0;
  // Without a version, it replaces whatever is there.
  virtual bool replace(const Path& path, std::string_view content,
                       const std::optional<std::string>& version) const = 0;
  virtual void create_once(const Path& path, std::string_view content) const = 0;
  virtual void remove(const Path& path) const = 0;

  [[nodiscard]] virtual PathKind kind_of(const Path& path) const = 0;
  [[nodiscard]] virtual std::vector<FolderEntry> list(const Path& folder) const = 0;
  [[nodiscard]] virtual std::vector<FolderEntry> match(const std::string& pattern) const = 0;
  [[nodiscard]] virtual Path absolute(const Path& path) const = 0;
  [[nodiscard]] virtual Path resolved(const Path& path) const = 0;

  virtual void make_folder(const Path& folder) const = 0;
  virtual void make_mark(const Path& path) const = 0;
  virtual void sync_folder(const Path& folder) const = 0;
  virtual void check_can_write(const Path& folder) const = 0;
  virtual void drop_unfinished(const Path& folder,
                               absl::FunctionRef<bool(const Path&)> is_abandoned) const = 0;
};

const Storage& local_storage();
const Storage& s3_storage();

}  // namespace cleave
