#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "formats/byte_stream.h"
#include "framework/ir/attrs.h"

namespace cleave {
struct FolderEntry;
}  // namespace cleave

namespace cleave::data {

class ArrowStream;

// Why a source is opened.
struct Opening {
  // For a pass, and not for a look at its start. A pipe can give that once.
  bool is_pass = false;
  // Ends a wait for a pipe.
  std::stop_token stop;
};

// A folder named `column=value`, as Hive and Spark lay out tables.
struct Partition {
  std::string column;
  std::string value;
};

// Bytes, or a table of Arrow batches, that can be read from the start.
struct Source {
  std::string name;
  // The bytes as they are stored.
  std::function<std::unique_ptr<ByteStream>(const Opening&)> open;
  // Of a file it covers every byte, and of a pipe its start.
  std::function<uint64_t()> fingerprint;
  // What checkpoints knew it by, if that was something else; see BatchSource::former_identity.
  std::function<uint64_t()> former_fingerprint;
  int64_t stored_bytes = 0;
  bool is_pipe = false;
  std::vector<Partition> partitions;

  // A table, which another library decodes. Its batches need to have only the columns that are
  // asked for. It is opened and read on any thread.
  std::function<std::unique_ptr<ArrowStream>(const Names& columns, const Opening&)> open_table;
  Names table_columns;      // as arrow_columns names them
  int64_t table_rows = -1;  // if they are known

  bool grows = false;              // more lines may follow its end
  bool starts_a_stream = false;    // it has only the first events of one
  const char* line_name = "line";  // for messages

  [[nodiscard]] bool is_table() const { return static_cast<bool>(open_table); }
};

using Sources = std::vector<Source>;

// The files that these paths, folders and glob patterns name, each folder and pattern in sorted
// order. Folders are searched at any depth, without names that start with '.' or '_'.
Names find_files(const Names& paths);
// The same for one path whose files come and go. A folder or a pattern may have none. Files and
// folders that a writer is yet to rename are left out, unless the path names them before any
// wildcard.
std::vector<FolderEntry> files_so_far(const std::string& path);

// A file, a pipe or, as "-", standard input.
Source file_source(const std::string& path);
Sources files(const Names& paths);
Source text_source(std::string name, std::string text);

// "Parquet", "Arrow" or "Arrow stream" if the bytes are that, and otherwise nothing.
std::string_view table_format(const Source& source);
// Whether a file that starts so is neither compressed nor a table.
bool starts_plain_text(std::string_view start);
// The bytes without their compression. Throws if they are packed in some other way.
std::unique_ptr<ByteStream> open_text(const Source& source, const Opening& opening);

}  // namespace cleave::data
