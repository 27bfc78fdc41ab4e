#include "formats/source.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>
#include <map>
#include <mutex>

#include "formats/pipe.h"
#include "formats/text.h"
#include "formats/threads.h"
#include "framework/base/file.h"
#include "framework/base/hash.h"
#include "framework/runtime/interrupt.h"

namespace cleave::data {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMagicBytes = 16;

uint64_t hash_of_content(const File& file) {
  constexpr int64_t kPartBytes = 8 << 20;
  constexpr int64_t kPieceBytes = 1 << 18;
  const int64_t size = file.size();
  std::vector<uint64_t> parts((size + kPartBytes - 1) / kPartBytes);
  in_parallel(parts.size(), [&](int64_t part, int slot) {
    const int64_t start = part * kPartBytes;
    const int64_t end = std::min(start + kPartBytes, size);
    std::string piece;
    for (int64_t offset = start; offset < end; offset += kPieceBytes) {
      piece.resize(std::min(kPieceBytes, end - offset));
      file.read(offset, std::as_writable_bytes(std::span(piece)));
      parts[part] = hash_bytes(piece, parts[part]);
    }
    if (slot == 0) check_interrupt();
  });
  return hash_bytes({reinterpret_cast<const char*>(parts.data()), parts.size() * sizeof(uint64_t)});
}

// A process reads a large file again only once it has changed. A small one can be rewritten within
// one tick of the file system's clock.
uint64_t hash_of_file(const std::string& path) {
  constexpr int64_t kLargeBytes = 16 << 20;
  static std::mutex mutex;
  static std::map<std::string, std::pair<std::string, uint64_t>> known;
  const File file = File::open(path);
  // The store has hashed it, and every trainer would otherwise download all of the data once more.
  if (is_remote(path)) return hash_bytes(file.version(), file.size());
  if (file.size() < kLargeBytes) return hash_of_content(file);
  const std::string version = file.version();
  if (const std::scoped_lock lock(mutex); known[path].first == version) return known[path].second;
  const uint64_t hash = hash_of_content(file);
  const std::scoped_lock lock(mutex);
  known[path] = {version, hash};
  return hash;
}

uint64_t hash_of_ends(const std::string& path) {
  constexpr int64_t kEndBytes = 1 << 16;
  const File file = File::open(path);
  std::string ends;
  for (const int64_t offset : {int64_t{0}, std::max(file.size() - kEndBytes, kEndBytes)}) {
    std::string bytes(std::clamp<int64_t>(file.size() - offset, 0, kEndBytes), '\0');
    file.read(offset, std::as_writable_bytes(std::span(bytes)));
    ends += bytes;
  }
  return hash_bytes(ends, file.size());
}

std::unique_ptr<ByteStream> open_file(const std::string& path) {
  const auto file = std::make_shared<const File>(File::open(path));
  return stored([file, size = file->size()](int64_t offset, std::span<char> buffer) {
    buffer = buffer.first(std::clamp<int64_t>(size - offset, 0, std::ssize(buffer)));
    file->read(offset, std::as_writable_bytes(buffer));
    return buffer.size();
  });
}

bool is_hidden_name(std::string_view name) {
  return name.starts_with('.') || name.starts_with('_');
}

// Writers give these names to files and folders that they will rename.
bool is_draft_name(std::string_view name) {
  constexpr std::array kEndings{".tmp",        ".temp",       ".part",      ".partial",
                                ".inprogress", ".crdownload", "._COPYING_", "~"};
  return is_hidden_name(name) ||
         std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

// Only the names from the first wildcard on count. They are paired from the end, since a leading ~
// stands for several.
bool matches_a_draft(const std::string& pattern, const fs::path& match) {
  const size_t wildcard = pattern.find_first_of("*?[");
  if (wildcard == kNone || match.native() == pattern) return false;
  const auto names_in = [](const fs::path& path) {
    Names names(path.begin(), path.end());
    std::erase_if(names, [](auto& name) { return name.empty() || name == "." || name == ".."; });
    return names;
  };
  const Names names = names_in(match);
  const auto count = std::min(std::ssize(names_in(pattern.substr(wildcard))), std::ssize(names));
  return std::any_of(names.end() - count, names.end(), is_draft_name);
}

void add_files(const FolderEntry& entry, std::vector<FolderEntry>& found,
               bool is_followed = false) {
  if (entry.kind == PathKind::kFile) return found.push_back(entry);
  if (entry.kind != PathKind::kFolder) {
    if (is_followed && !is_there(entry.path)) return;
    fail("{} is not a regular file", entry.path.string());
  }
  for (const FolderEntry& inner : list_folder(entry.path)) {
    const std::string name = inner.path.filename();
    if (!(is_followed ? is_draft_name(name) : is_hidden_name(name)))
      add_files(inner, found, is_followed);
  }
}

std::vector<FolderEntry> named_by(const std::string& path) {
  const PathKind kind = kind_of(path);
  return kind == PathKind::kMissing ? entries_matching(path) : std::vector{FolderEntry{path, kind}};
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

std::string_view table_format_of(std::string_view start) {
  if (start.starts_with("PAR1")) return "Parquet";
  if (start.starts_with("ARROW1")) return "Arrow";
  return start.starts_with("\xFF\xFF\xFF\xFF") ? "Arrow stream" : "";
}

// Hive writes '/' as %2F.
std::string without_escapes(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = text[i];
    if (byte == '%' && i + 2 < text.size()) {
      const char* digits = &text[i + 1];
      uint8_t escaped = 0;
      if (std::from_chars(digits, digits + 2, escaped, 16).ptr == digits + 2) {
        byte = escaped;
        i += 2;
      }
    }
    plain += static_cast<char>(byte);
  }
  return std::string(is_utf8(plain) ? trim(plain) : text);
}

std::vector<Partition> partitions_of(const fs::path& file) {
  std::vector<Partition> partitions;
  for (const fs::path& folder : absolute_path(file).lexically_normal().parent_path()) {
    const std::string_view name = folder.native();
    const size_t sign = name.find('=');
    if (sign == 0 || sign == kNone || !is_utf8(name)) continue;
    Partition partition{without_escapes(name.substr(0, sign)),
                        without_escapes(name.substr(sign + 1))};
    if (partition.value == "__HIVE_DEFAULT_PARTITION__") partition.value.clear();
    std::erase_if(partitions, [&](auto& outer) { return outer.column == partition.column; });
    partitions.push_back(std::move(partition));
  }
  return partitions;
}

}  // namespace

Names find_files(const Names& paths) {
  if (paths.empty()) fail("no data files were given");
  Names found;
  for (const std::string& path : paths) {
    if (is_pipe(path)) {
      found.push_back(path);
      continue;
    }
    const std::vector<FolderEntry> matches = named_by(path);
    if (matches.empty()) fail("cannot read {}: no such file or folder", path);
    std::vector<FolderEntry> files;
    for (const FolderEntry& match : matches) add_files(match, files);
    if (files.empty()) fail("there are no data files in {}", path);
    for (const FolderEntry& file : files) found.push_back(file.path);
  }
  return found;
}

std::vector<FolderEntry> files_so_far(const std::string& path) {
  const std::vector<FolderEntry> matches = named_by(path);
  // A store has no empty folders.
  if (matches.empty() && !is_remote(path) && path.find_first_of("*?[") == kNone)
    fail("cannot read {}: no such file or folder", path);
  std::vector<FolderEntry> found;
  for (const FolderEntry& match : matches) {
    if (!matches_a_draft(path, match.path)) add_files(match, found, true);
  }
  return found;
}

Source file_source(const std::string& path) {
  if (is_pipe(path)) return pipe_source(path);
  return {.name = path,
          .open = [path](const Opening&) { return open_file(path); },
          .fingerprint = [path] { return hash_of_file(path); },
          .former_fingerprint = [path] { return hash_of_ends(path); },
          .stored_bytes = File::open(path).size(),
          .partitions = partitions_of(path)};
}

Sources files(const Names& paths) {
  Sources sources;
  for (const std::string& path : find_files(paths)) sources.push_back(file_source(path));
  return sources;
}

Source text_source(std::string name, std::string text) {
  const auto held = std::make_shared<const std::string>(std::move(text));
  const auto read_at = [held](int64_t offset, std::span<char> buffer) {
    return held->copy(buffer.data(), buffer.size(), offset);
  };
  return {.name = std::move(name),
          .open = [read_at](const Opening&) { return stored(read_at); },
          .fingerprint = [held] { return hash_bytes(*held); },
          .stored_bytes = std::ssize(*held)};
}

std::string_view table_format(const Source& source) {
  return table_format_of(read_up_to(*source.open({}), kMagicBytes));
}

bool starts_plain_text(std::string_view start) {
  return !is_compressed(start) && table_format_of(start).empty();
}

std::unique_ptr<ByteStream> open_text(const Source& source, const Opening& opening) {
  const std::string start = read_up_to(*source.open({.stop = opening.stop}), kMagicBytes);
  refuse_other_packaging(source.name, start);
  if (const std::string_view format = table_format_of(start); !format.empty()) {
    fail("{} is {}, which only the Python package reads", source.name, format);
  }
  return decompressed(source.open(opening), start, source.name);
}

}  // namespace cleave::data
