#include "formats/record_reader.h"

#include <algorithm>
#include <cstring>

#include "formats/column_names.h"
#include "formats/delimited.h"

namespace cleave::data {
namespace {

constexpr size_t kReadBytes = 1 << 18;
// The layout is found from this many lines, or fewer if they are long.
constexpr size_t kLayoutLines = 200;
constexpr size_t kLayoutBytes = 1 << 20;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

bool starts_with_total(std::string_view text) {
  if (text.starts_with('"')) text.remove_prefix(1);
  if (text.size() < 3) return false;
  const std::array start{text[0] | ' ', text[1] | ' '};
  const auto is = [&](int first, int second) { return start == std::array{first, second}; };
  if (!is('t', 'o') && !is('g', 'r') && !is('s', 'u')) return false;
  text = text.substr(0, 16);
  const std::string word = column_key(text.substr(0, text.find_first_of(",;|\t\"")));
  return word == "total" || word == "totals" || word == "grandtotal" || word == "sum";
}

}  // namespace

std::string place_in(const Source& source, int64_t line) {
  return fmt::format("{}, {} {}", source.name, source.is_table() ? "row" : source.line_name, line);
}

RecordReader::RecordReader(const Source& source, const ReadOptions& options,
                           const Expected& expected, const Opening& opening)
    : source_(source), stream_(open_text(source, opening)) {
  if (options.format == "parquet") fail("{} is not a Parquet file", source.name);
  if (options.format == "arrow") fail("{} is not an Arrow file", source.name);
  if (!options.encoding.empty()) {
    stream_ = decoded(std::move(stream_), options.encoding, source.name);
  }
  if (line_at(0)) unread_ = without_byte_order_mark(unread_);
  open_layout(options, expected);
}

void RecordReader::open_layout(const ReadOptions& options, const Expected& expected) {
  std::optional<Line> line;
  while ((line = line_at(0)) && (lines_ < options.skip_rows || trim(text_of(*line)).empty())) {
    pass(*line);
  }
  std::vector<Line> first;
  for (; line && first.size() < kLayoutLines && line->start < kLayoutBytes;
       line = line_at(line->next)) {
    first.push_back(*line);
  }
  if (first.empty()) return;
  std::vector<Record> records;
  for (const Line& each : first) {
    const Record& record = records.emplace_back(text_of(each), lines_ + std::ssize(records) + 1);
    try {
      if (records.size() == 1 || !options.skip_bad_lines) check_text(record.text);
    } catch (const BadLine& error) {
      fail("{}: {}", place_in(source_, record.line), error.what());
    }
  }
  try {
    layout_ = find_layout(source_.name, records, options, expected);
  } catch (const Error& error) {
    fail("{}: {}", source_.name, error.what());
  }
  delimited_ = dynamic_cast<const Delimited*>(layout_.get());
  while (lines_ + 1 < layout_->first_line && (line = line_at(0))) pass(*line);
}

bool RecordReader::next(Record& record) {
  while (layout_) {
    std::optional<Line> line = line_at(0);
    if (!line) break;
    record = {.line = lines_ + 1};
    const bool is_joined =
        has_quote_ && delimited_ != nullptr && delimited_->opens_quote(text_of(*line));
    if (is_joined) join_quoted_lines(*line, record);
    if (!saw_total_ && starts_with_total(text_of(*line))) {
      saw_total_ = true;  // anywhere but last, the word is a category
      if (only_blank_lines_follow(*line))
        record.fault = "this last line is a total, not a sample; remove it";
    }
    if (!is_joined) record.text = text_of(*line);
    pass(*line);
    if (layout_->is_blank(record.text)) continue;
    if (!layout_->header.empty() && without_byte_order_mark(record.text) == layout_->header) {
      record.fault = "this line repeats the header; remove it";
    }
    return true;
  }
  return false;
}

// Makes `line` reach to the record's end.
void RecordReader::join_quoted_lines(Line& line, Record& record) {
  joined_ = text_of(line);
  Line last = line;
  const auto next = [&]() -> std::optional<std::string_view> {
    const auto more = last.next <= kMaxRecordBytes ? line_at(last.next) : std::nullopt;
    if (more) last = *more;
    return more ? std::optional(text_of(last)) : std::nullopt;
  };
  std::optional<size_t> further;
  try {
    further = delimited_->further_lines(joined_, next);
  } catch (const BadLine& error) {
    fail("{}: {}", place_in(source_, record.line), error.what());
  }
  if (!further) {
    fail("{}: a quote opens and is never closed; if it is an ordinary character, pass --no-quotes",
         place_in(source_, record.line));
  }
  for (size_t i = 0; i < *further; ++i, ++lines_) {
    last = line_at(line.next).value_or(last);
    (joined_ += '\n') += text_of(last);
    line.next = last.next;
  }
  record.text = joined_;
}

bool RecordReader::only_blank_lines_follow(Line line) {
  while (const std::optional<Line> more = line_at(line.next)) {
    line = *more;
    if (!layout_->is_blank(text_of(line)) || line.next > kMaxRecordBytes) return false;
  }
  return true;
}

double RecordReader::stored_bytes_used() const {
  const double share = 1 - static_cast<double>(unread_.size()) / std::max<int64_t>(bytes_, 1);
  return share * stream_->stored_bytes_read();
}

// A line ends with LF, CRLF or CR.
std::optional<RecordReader::Line> RecordReader::line_at(size_t start) {
  // A file may have only CR, and must not be searched to its end for each line.
  constexpr size_t kSearchBytes = 1024;
  for (size_t from = start;;) {
    const std::string_view part = unread_.substr(from, has_return_ ? kSearchBytes : kNone);
    size_t end = part.find('\n');
    if (has_return_) end = std::min(end, part.substr(0, end).find('\r'));
    from += std::min(end, part.size());
    if (from - start > kMaxRecordBytes) {
      fail("{}: the line is longer than the limit of {} MiB", place_in(source_, lines_ + 1),
           kMaxRecordBytes >> 20U);
    }
    if (end != kNone) {
      const bool is_return = unread_[from] == '\r';
      if (is_return && from + 1 == unread_.size()) read_more();
      const bool is_both = is_return && unread_.substr(from + 1).starts_with('\n');
      return Line{start, from, from + (is_both ? 2 : 1)};
    }
    if (from == unread_.size() && !read_more()) {
      return from > start ? std::optional(Line{start, from, from}) : std::nullopt;
    }
  }
}

void RecordReader::pass(const Line& line) {
  unread_.remove_prefix(line.next);
  ++lines_;
}

bool RecordReader::read_more() {
  if (has_ended_) return false;
  size_t start = unread_.empty() ? 0 : unread_.data() - buffer_.data();
  const size_t kept = unread_.size();
  if (start > 0 && start + kept + (kReadBytes / 2) > buffer_.size()) {
    std::memmove(buffer_.data(), unread_.data(), kept);
    start = 0;
    has_return_ = std::string_view(buffer_.data(), kept).find('\r') != kNone;
    has_quote_ = std::string_view(buffer_.data(), kept).find('"') != kNone;
  }
  if (kept + (kReadBytes / 2) > buffer_.size()) buffer_.resize((2 * kept) + kReadBytes);
  const size_t count = stream_->read(std::span(buffer_).subspan(start + kept));
  unread_ = std::string_view(buffer_).substr(start, kept + count);
  has_return_ = has_return_ || unread_.find('\r', kept) != kNone;
  has_quote_ = has_quote_ || unread_.find('"', kept) != kNone;
  bytes_ += static_cast<int64_t>(count);
  has_ended_ = count == 0 && !source_.grows;
  return count > 0;
}

}  // namespace cleave::data
