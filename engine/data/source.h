#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "framework/ir/attrs.h"

namespace cleave::data {

class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // Fills the start of the buffer. Gives 0 only at the true end: a stream that is cut short throws.
  virtual size_t read(std::span<char> buffer) = 0;
  // How much of the source, as it is stored, has been used so far.
  [[nodiscard]] virtual int64_t stored_bytes_read() const { return 0; }
};

// Text that can be read from its start any number of times.
struct Source {
  std::string name;
  std::function<std::unique_ptr<ByteStream>()> open;
  std::function<uint64_t()> fingerprint;
  // Of a file: its size, and its first and last 64 KiB. See BatchSource::former_identity.
  std::function<uint64_t()> hash_of_ends;
  int64_t stored_bytes = 0;

  // A table that another library decodes (Parquet, a frame) arrives as CSV with no header, and says
  // here what it holds. It is read only on the thread that asks for batches.
  Names table_columns;
  int64_t table_rows = 0;

  [[nodiscard]] bool is_table() const { return !table_columns.empty(); }
};

using Sources = std::vector<Source>;

// The files that these paths, folders and glob patterns name, each folder and pattern in sorted
// order. Folders are searched at any depth, without names that start with '.' or '_'.
Names find_files(const Names& paths);

// A plain, gzip or zstd file. Its fingerprint covers every byte.
Source file_source(const std::string& path);
Sources files(const Names& paths);

Source text_source(std::string name, std::string text);

// The same text as UTF-8. `encoding` is a name that iconv knows.
std::unique_ptr<ByteStream> decoded(std::unique_ptr<ByteStream> stream, const std::string& encoding,
                                    const std::string& name);

}  // namespace cleave::data
