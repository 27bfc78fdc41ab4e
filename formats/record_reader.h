#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "formats/layout.h"
#include "formats/source.h"

namespace cleave::data {

class Delimited;

inline constexpr size_t kMaxRecordBytes = size_t{16} << 20U;

// "train.csv, line 7", for messages.
std::string place_in(const Source& source, int64_t line);

// The samples of one source of text, without its titles, header and blank lines.
class RecordReader {
 public:
  // The source must outlive the reader.
  RecordReader(const Source& source, const ReadOptions& options, const Expected& expected,
               const Opening& opening = {});

  // Null if the source holds no text.
  [[nodiscard]] const std::shared_ptr<Layout>& layout() const { return layout_; }
  // The record's text lasts until the next call. A source that grows can give more after its end.
  bool next(Record& record);
  // About how much of the source, as it is stored, the records so far took.
  [[nodiscard]] double stored_bytes_used() const;

 private:
  // Places count from the first byte that has not been passed.
  struct Line {
    size_t start = 0;
    size_t end = 0;
    size_t next = 0;
  };

  void open_layout(const ReadOptions& options, const Expected& expected);
  void join_quoted_lines(Line& line, Record& record);
  bool only_blank_lines_follow(Line line);
  std::optional<Line> line_at(size_t start);
  void pass(const Line& line);
  bool read_more();
  [[nodiscard]] std::string_view text_of(const Line& line) const {
    return {unread_.data() + line.start, line.end - line.start};
  }

  const Source& source_;
  std::unique_ptr<ByteStream> stream_;
  std::shared_ptr<Layout> layout_;
  const Delimited* delimited_ = nullptr;

  std::string buffer_;
  std::string_view unread_;
  // Of the buffer. Most files have neither, and are then spared the search in each line.
  bool has_return_ = false;
  bool has_quote_ = false;
  bool has_ended_ = false;
  std::string joined_;
  int64_t bytes_ = 0;
  int64_t lines_ = 0;  // that have been passed
  bool saw_total_ = false;
};

}  // namespace cleave::data
