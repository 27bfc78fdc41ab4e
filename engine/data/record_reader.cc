#include "engine/data/record_reader.h"

#include <algorithm>
#include <filesystem>
#include <utility>

namespace cleave::data {
namespace {

constexpr size_t kBufferBytes = 1 << 17;
// The layout is found from this many lines, or fewer if they are long.
constexpr size_t kLayoutLines = 200;
constexpr size_t kLayoutBytes = 1 << 20;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

void check_choice(std::string_view option, const std::string& value, const Names& choices) {
  if (value.empty() || std::ranges::find(choices, value) != choices.end()) return;
  Names quoted;
  for (const std::string& choice : choices) quoted.push_back(shown(choice));
  fail("{} must be one of {}, got {}", option, listed(quoted), shown(value));
}

void check_character(std::string_view option, const std::string& value) {
  if (value.size() > 1 || value.find_first_of("\"\r\n") != std::string::npos) {
    fail("{} must be one ASCII character, not a quote or a line end; got {}", option, shown(value));
  }
}

std::string_view format_by_name(const std::string& name) {
  std::filesystem::path path = lower_case(name);
  if (path.extension() == ".gz" || path.extension() == ".zst") path = path.stem();
  const std::string extension = path.extension();
  if (extension == ".csv" || extension == ".tsv") return "csv";
  if (extension == ".libsvm" || extension == ".svm") return "libsvm";
  if (extension == ".libffm" || extension == ".ffm") return "libffm";
  return extension == ".slot" ? "slot" : "";
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

// Letters beyond ASCII that are valid as UTF-8 are hardly ever anything else.
bool starts_as_utf8(const Source& source) {
  const std::unique_ptr<ByteStream> stream = source.open();
  std::string buffer(kBufferBytes, '\0');
  std::string start;
  for (size_t count = 1; count > 0 && start.size() < kLayoutBytes;) {
    count = stream->read(buffer);
    start.append(buffer, 0, count);
  }
  if (start.size() >= kLayoutBytes) start.resize(start.find_last_of("\r\n") + 1);
  return std::ranges::any_of(start, [](unsigned char c) { return c > 0x7F; }) && is_utf8(start);
}

bool is_json(Lines lines) {
  std::string start;
  for (const Record& line : lines.first(std::min<size_t>(lines.size(), 3))) {
    start += trim(line.text).substr(0, 16);
  }
  std::erase(start, ' ');
  return start.starts_with("{\"") || start.starts_with("[{\"");
}

bool starts_with_total(std::string_view text) {
  if (text.starts_with('"')) text.remove_prefix(1);
  if (text.empty() || text[0] <= '9') return false;
  text = text.substr(0, 16);
  const std::string word = column_key(text.substr(0, text.find_first_of(",;|\t\"")));
  return word == "total" || word == "totals" || word == "grandtotal" || word == "sum";
}

}  // namespace

void check(const ReadOptions& options) {
  check_choice("format", options.format,
               {"csv", "tsv", "parquet", "libsvm", "libffm", "slot", "criteo"});
  check_choice("decimal", options.decimal, {".", ","});
  check_choice("slot_order", options.slot_order, {"slot:value", "value:slot"});
  if (options.separator != "::") check_character("separator", options.separator);
  check_character("list_separator", options.list_separator);
  if (!options.encoding.empty()) decoded(nullptr, options.encoding, {});
  if (options.skip_rows < 0) fail("skip_rows must be 0 or more, got {}", options.skip_rows);
}

std::string place_in(const Source& source, int64_t line) {
  return fmt::format("{}, {} {}", source.name, source.is_table() ? "row" : "line", line);
}

void check(const Record& record) {
  check_text(record.text);
  if (!record.fault.empty()) reject("{}; remove it", record.fault);
}

RecordReader::RecordReader(const Source& source, const ReadOptions& options,
                           const Expected& expected)
    : source_(source), stream_(source.open()), buffer_(kBufferBytes, '\0') {
  if (source.is_table()) {
    layout_ = table_layout(source.table_columns);
    return;
  }
  if (options.format == "parquet") fail("{} is not a Parquet file", source.name);
  // One encoding is given for all files, and a schema keeps it for later ones.
  if (!options.encoding.empty() && !starts_as_utf8(source)) {
    stream_ = decoded(std::move(stream_), options.encoding, source.name);
  }
  find_layout(options, expected);
}

void RecordReader::find_layout(ReadOptions options, const Expected& expected) {
  std::vector<Record> lines;
  size_t bytes = 0;
  for (Record line; lines.size() < kLayoutLines && bytes < kLayoutBytes && read_line(line);) {
    if (line.line == 1) line.text = std::string(without_byte_order_mark(line.text));
    if (line.line <= options.skip_rows || (lines.empty() && trim(line.text).empty())) continue;
    try {
      if (lines.empty() || !options.skip_bad_lines) check_text(line.text);
    } catch (const BadLine& error) {
      fail("{}: {}", place_in(source_, line.line), error.what());
    }
    bytes += line.text.size();
    lines.push_back(line);
  }
  if (lines.empty()) return;
  if (options.separator.empty() && is_json(lines)) {
    fail("{} is JSON; save it as CSV or Parquet, or in Python pass it as a pandas frame",
         source_.name);
  }

  if (options.format.empty()) options.format = format_by_name(source_.name);
  if (options.format.empty() && options.separator.empty()) {
    options.format = entry_format_of(lines, expected);
  }
  try {
    const bool entries = options.format.starts_with("lib") || options.format == "slot";
    layout_ = (entries ? entry_layout : delimited_layout)(lines, options, expected);
  } catch (const Error& error) {
    fail("{}: {}", source_.name, error.what());
  }
  for (Record& line : lines) {
    if (line.line >= layout_->first_line) first_lines_.push_back(std::move(line));
  }
}

bool RecordReader::next(Record& record) {
  do {
    if (!layout_ || !next_line(record)) return false;
    for (bool open = layout_->ends_in_quotes(record.text, false); open;) {
      Record more;
      if (!next_line(more) || record.text.size() > kMaxRecordBytes) {
        fail("{}: a quote opens and is never closed", place_in(source_, record.line));
      }
      (record.text += '\n') += more.text;
      open = layout_->ends_in_quotes(more.text, true);
    }
  } while (layout_->is_blank(record.text));
  record.fault = {};
  if (source_.is_table()) {
    record.line = ++records_;
  } else if (without_byte_order_mark(record.text) == layout_->header && !layout_->header.empty()) {
    record.fault = "this line repeats the header";
  } else if (!saw_total_ && starts_with_total(record.text)) {
    saw_total_ = true;  // anywhere but last, the word is a category
    if (only_blank_lines_follow()) record.fault = "this last line is a total, not a sample";
  }
  return true;
}

bool RecordReader::only_blank_lines_follow() {
  for (Record line; next_line(line);) {
    if (layout_->is_blank(line.text)) continue;
    first_lines_.push_front(std::move(line));
    return false;
  }
  return true;
}

double RecordReader::stored_bytes_used() const {
  const double share = 1 - static_cast<double>(unread_.size()) / std::max<int64_t>(bytes_, 1);
  return share * stream_->stored_bytes_read();
}

bool RecordReader::next_line(Record& line) {
  if (first_lines_.empty()) return read_line(line);
  line = std::move(first_lines_.front());
  first_lines_.pop_front();
  return true;
}

bool RecordReader::refill() {
  unread_ = std::string_view(buffer_).substr(0, stream_->read(buffer_));
  bytes_ += std::ssize(unread_);
  bytes_without_newline_ = 0;
  return !unread_.empty();
}

// A line ends with LF, CRLF or CR.
bool RecordReader::read_line(Record& line) {
  line.text.clear();
  line.line = lines_ + 1;
  while (!unread_.empty() || refill()) {
    if (std::exchange(after_carriage_return_, false) && unread_.front() == '\n') {
      unread_.remove_prefix(1);
      continue;
    }
    const size_t newline = std::min(unread_.find('\n', bytes_without_newline_), unread_.size());
    const size_t end = std::min(unread_.substr(0, newline).find('\r'), newline);
    line.text += unread_.substr(0, end);
    if (line.text.size() > kMaxRecordBytes) {
      fail("{}: the line is longer than the limit of {} MiB", place_in(source_, line.line),
           kMaxRecordBytes >> 20U);
    }
    if (end == unread_.size()) {
      unread_ = {};
      continue;
    }
    after_carriage_return_ = end < newline;
    bytes_without_newline_ = after_carriage_return_ ? newline - end - 1 : 0;
    unread_.remove_prefix(end + 1);
    ++lines_;
    return true;
  }
  return !line.text.empty();
}

}  // namespace cleave::data
