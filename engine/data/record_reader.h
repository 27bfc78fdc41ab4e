#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>

#include "engine/data/layout.h"
#include "engine/data/source.h"

namespace cleave::data {

inline constexpr size_t kMaxRecordBytes = size_t{16} << 20U;

// Throws unless every option has a value that it can have.
void check(const ReadOptions& options);

// "train.csv, line 7", for messages.
std::string place_in(const Source& source, int64_t line);

// Throws BadLine unless the record is UTF-8 text that may be a sample.
void check(const Record& record);

// The samples of one source, as text, without its titles, header and blank lines.
class RecordReader {
 public:
  // The source must outlive the reader.
  RecordReader(const Source& source, const ReadOptions& options, const Expected& expected);

  // Null if the source holds no text.
  [[nodiscard]] const std::shared_ptr<Layout>& layout() const { return layout_; }
  bool next(Record& record);
  // About how much of the source, as it is stored, the records so far took.
  [[nodiscard]] double stored_bytes_used() const;

 private:
  void find_layout(ReadOptions options, const Expected& expected);
  bool only_blank_lines_follow();
  bool next_line(Record& line);
  bool read_line(Record& line);
  bool refill();

  const Source& source_;
  std::unique_ptr<ByteStream> stream_;
  std::shared_ptr<Layout> layout_;
  std::deque<Record> first_lines_;

  std::string buffer_;
  std::string_view unread_;
  size_t bytes_without_newline_ = 0;  // at the start of unread_
  bool after_carriage_return_ = false;
  int64_t bytes_ = 0;
  int64_t lines_ = 0;
  int64_t records_ = 0;
  bool saw_total_ = false;
};

}  // namespace cleave::data
