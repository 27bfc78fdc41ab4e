#include "engine/data/source.h"

#include <glob.h>
#include <iconv.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <mutex>

#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/runtime/interrupt.h"
#include "framework/storage/checksum.h"
#include "framework/storage/file.h"

namespace cleave::data {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kChunkBytes = 1 << 16;

std::string read_part(const File& file, int64_t offset, int64_t most) {
  std::string bytes(std::clamp<int64_t>(file.size() - offset, 0, most), '\0');
  file.read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

// Reads a large file again only once it has changed. A small one can be rewritten within one tick
// of the file system's clock.
class FileHash {
 public:
  explicit FileHash(std::string path) : path_(std::move(path)) {}

  uint64_t value() {
    constexpr int64_t kLargeBytes = 16 << 20;
    constexpr int64_t kPieceBytes = 1 << 18;
    const auto lock = lock_interruptibly(mutex_);
    const File file = File::open(path_);
    const int64_t size = file.size();
    const std::string version = file.version();
    if (size >= kLargeBytes && version == version_) return value_;
    Checksum checksum;
    std::vector<std::byte> buffer(std::min(size, kPieceBytes));
    for (int64_t offset = 0; offset < size; offset += kPieceBytes) {
      const auto piece = std::span(buffer).first(std::min(kPieceBytes, size - offset));
      file.read(offset, piece);
      checksum.add(piece);
      if (offset > 0 && offset % kLargeBytes == 0) check_interrupt();
    }
    version_ = version;
    return value_ = checksum.value();
  }

 private:
  std::string path_;
  std::timed_mutex mutex_;
  std::string version_;
  uint64_t value_ = 0;
};

// zlib passes a file that is not gzip through as it is.
class GzipStream final : public ByteStream {
 public:
  explicit GzipStream(const std::string& path) : path_(path), file_(gzopen(path.c_str(), "rbe")) {
    if (!file_) fail("cannot open {}: {}", path, std::strerror(errno));
    gzbuffer(file_.get(), kChunkBytes);
  }

  size_t read(std::span<char> buffer) override {
    const int count = gzread(file_.get(), buffer.data(), buffer.size());
    if (count > 0) return count;
    int code = Z_OK;
    const char* message = gzerror(file_.get(), &code);
    if (code == Z_BUF_ERROR) fail("{} is cut short: its gzip data ends too early", path_);
    if (code != Z_OK) fail("cannot read {}", message);
    return 0;
  }

  [[nodiscard]] int64_t stored_bytes_read() const override { return gzoffset(file_.get()); }

 private:
  struct Close {
    void operator()(gzFile file) const { gzclose(file); }
  };

  std::string path_;
  std::unique_ptr<gzFile_s, Close> file_;
};

class ZstdStream final : public ByteStream {
 public:
  explicit ZstdStream(File file) : file_(std::move(file)) {}

  size_t read(std::span<char> buffer) override {
    ZSTD_outBuffer out{buffer.data(), buffer.size(), 0};
    while (out.pos == 0) {
      if (in_.pos == in_.size) {
        offset_ += std::ssize(chunk_);
        chunk_ = read_part(file_, offset_, kChunkBytes);
        in_ = {chunk_.data(), chunk_.size(), 0};
      }
      if (chunk_.empty() && frame_complete_) break;
      const size_t result = ZSTD_decompressStream(context_.get(), &out, &in_);
      if (ZSTD_isError(result) != 0) {
        fail("cannot read {}: {}", file_.path().string(), ZSTD_getErrorName(result));
      }
      frame_complete_ = result == 0;
      if (chunk_.empty() && out.pos == 0 && !frame_complete_) {
        fail("{} is cut short: its zstd data ends too early", file_.path().string());
      }
    }
    return out.pos;
  }

  [[nodiscard]] int64_t stored_bytes_read() const override { return offset_ + in_.pos; }

 private:
  File file_;
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
  std::string chunk_;
  ZSTD_inBuffer in_{};
  int64_t offset_ = 0;
  bool frame_complete_ = false;
};

class TextStream final : public ByteStream {
 public:
  explicit TextStream(std::shared_ptr<const std::string> text) : text_(std::move(text)) {}

  size_t read(std::span<char> buffer) override {
    const size_t count = text_->copy(buffer.data(), buffer.size(), offset_);
    offset_ += count;
    return count;
  }

  [[nodiscard]] int64_t stored_bytes_read() const override { return offset_; }

 private:
  std::shared_ptr<const std::string> text_;
  size_t offset_ = 0;
};

class DecodedStream final : public ByteStream {
 public:
  DecodedStream(std::unique_ptr<ByteStream> stream, std::string encoding, std::string name)
      : stream_(std::move(stream)), encoding_(std::move(encoding)), name_(std::move(name)) {
    iconv_t converter = iconv_open("UTF-8", encoding_.c_str());
    if (reinterpret_cast<intptr_t>(converter) == -1) fail("unknown encoding '{}'", encoding_);
    converter_.reset(converter);
  }

  size_t read(std::span<char> buffer) override {
    char* out = buffer.data();
    size_t room = buffer.size();
    while (true) {
      char* in = pending_.data();
      size_t left = pending_.size();
      const bool invalid =
          iconv(converter_.get(), &in, &left, &out, &room) == SIZE_MAX && errno == EILSEQ;
      pending_.erase(0, pending_.size() - left);
      if (room < buffer.size()) return buffer.size() - room;
      pending_.resize(left + kChunkBytes);
      pending_.resize(left + stream_->read(std::span(pending_).subspan(left)));
      if (pending_.empty()) return 0;
      if (invalid || pending_.size() == left) fail("{} is not {} text", name_, encoding_);
    }
  }

  [[nodiscard]] int64_t stored_bytes_read() const override { return stream_->stored_bytes_read(); }

 private:
  std::unique_ptr<ByteStream> stream_;
  std::string encoding_;
  std::string name_;
  std::string pending_;
  std::unique_ptr<void, int (*)(iconv_t)> converter_{nullptr, iconv_close};
};

void add_files(const fs::path& path, Names& found) {
  if (!fs::is_directory(path)) {
    if (!fs::is_regular_file(path)) {
      fail("{} is not a regular file; a dataset is read more than once, so save it first",
           path.string());
    }
    found.push_back(path);
    return;
  }
  std::vector<fs::path> entries{fs::directory_iterator(path), {}};
  std::ranges::sort(entries);
  for (const fs::path& entry : entries) {
    const char first = entry.filename().string().front();
    if (first != '.' && first != '_') add_files(entry, found);
  }
}

// Otherwise these would be reported as text in an unknown encoding.
void refuse_other_packaging(const std::string& path, std::string_view start) {
  const auto refuse = [&](std::string_view kind) {
    fail("{} is {}; unpack it, or save it as CSV (plain, gzip or zstd) or Parquet", path, kind);
  };
  if (start.starts_with("PK\x03\x04")) refuse("a zip archive or a workbook");
  if (start.starts_with("\xD0\xCF\x11\xE0")) refuse("a workbook");
  if (start.starts_with("BZh") && start.find("1AY&SY") == 4) refuse("compressed with bzip2");
  if (start.starts_with("\xFD\x37zXZ")) refuse("compressed with xz");
}

Names matches_of(const std::string& pattern) {
  glob_t result{};
  glob(pattern.c_str(), GLOB_NOSORT | GLOB_TILDE, nullptr, &result);
  Names matches(result.gl_pathv, result.gl_pathv + result.gl_pathc);
  globfree(&result);
  std::ranges::sort(matches);  // glob's own order depends on the locale
  return matches;
}

}  // namespace

Names find_files(const Names& paths) {
  if (paths.empty()) fail("no data files were given");
  Names found;
  for (const std::string& path : paths) {
    const size_t before = found.size();
    try {
      const Names matches = fs::exists(path) ? Names{path} : matches_of(path);
      if (matches.empty()) fail("cannot read {}: no such file or folder", path);
      for (const std::string& match : matches) add_files(match, found);
    } catch (const fs::filesystem_error& error) {
      fail("cannot read {}: {}", error.path1().string(), error.code().message());
    }
    if (found.size() == before) fail("there are no data files in {}", path);
  }
  return found;
}

Source file_source(const std::string& path) {
  const auto open = [path]() -> std::unique_ptr<ByteStream> {
    File file = File::open(path);
    const std::string start = read_part(file, 0, 16);
    refuse_other_packaging(path, start);
    const std::string magic = start.substr(0, 4);
    if (magic == "PAR1") fail("{} is Parquet, which only the Python package reads", path);
    // The second is a skippable frame, with which pzstd starts.
    if (magic == "\x28\xB5\x2F\xFD" || magic == "\x50\x2A\x4D\x18") {
      return std::make_unique<ZstdStream>(std::move(file));
    }
    return std::make_unique<GzipStream>(path);
  };
  const auto hash_of_ends = [path] {
    const File file = File::open(path);
    const int64_t tail = std::max(file.size() - kChunkBytes, kChunkBytes);
    return hash_bytes(read_part(file, 0, kChunkBytes) + read_part(file, tail, kChunkBytes),
                      file.size());
  };
  return {.name = path,
          .open = open,
          .fingerprint = [hash = std::make_shared<FileHash>(path)] { return hash->value(); },
          .hash_of_ends = hash_of_ends,
          .stored_bytes = File::open(path).size()};
}

Sources files(const Names& paths) {
  Sources sources;
  for (const std::string& path : find_files(paths)) sources.push_back(file_source(path));
  return sources;
}

Source text_source(std::string name, std::string text) {
  const auto held = std::make_shared<const std::string>(std::move(text));
  return {.name = std::move(name),
          .open = [held] { return std::make_unique<TextStream>(held); },
          .fingerprint = [held] { return hash_bytes(*held); },
          .stored_bytes = std::ssize(*held)};
}

std::unique_ptr<ByteStream> decoded(std::unique_ptr<ByteStream> stream, const std::string& encoding,
                                    const std::string& name) {
  return std::make_unique<DecodedStream>(std::move(stream), encoding, name);
}

}  // namespace cleave::data
