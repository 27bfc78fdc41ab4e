#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "framework/base/error.h"
#include "framework/ir/attrs.h"

// Words and numbers in text, and how messages show them.
namespace cleave::data {

using Words = std::vector<std::string_view>;

inline constexpr size_t kNone = std::string_view::npos;
inline constexpr std::string_view kDigits = "0123456789";

// A fault of one line, which may be skipped on request. The reader adds the file and the line.
class BadLine : public Error {
 public:
  using Error::Error;
};

template <typename... Args>
[[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) {
  throw BadLine(fmt::format(format, std::forward<Args>(args)...));
}

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

inline bool consists_of(std::string_view text, std::string_view characters) {
  return !text.empty() && text.find_first_not_of(characters) == kNone;
}

inline std::string_view trim(std::string_view text) {
  while (!text.empty() && (text.front() == ' ' || text.front() == '\t')) text.remove_prefix(1);
  while (!text.empty() && (text.back() == ' ' || text.back() == '\t')) text.remove_suffix(1);
  return text;
}

// The parts between runs of spaces and tabs.
void split_words(std::string_view text, Words& words);
std::string lower_case(std::string_view text);
// With LF in the place of each CRLF and CR.
std::string with_line_feeds(std::string text);
// Unicode's form C, in which an accented letter is one code point.
std::string composed(std::string_view text);
inline constexpr size_t kUuidBytes = 16;
std::string uuid_text(std::string_view bytes);
// The content of a string in Python's or JSON's quotes.
std::string unescaped(std::string_view content, bool is_bytes);

// A number as C writes it, with `decimal` for the point. It may be infinite.
std::optional<double> parse_number(std::string_view text, char decimal = '.');
// Digits from -2^63 to 2^64 - 1, by their bits.
std::optional<int64_t> parse_integer(std::string_view text);
// "true" or "false" in any letter case.
std::optional<bool> parse_bool(std::string_view text);
// True for "", "?", "NA", "N/A", "#N/A", "<NA>", "NaN", "NaT", "null", "None" and "\N", in any
// case.
bool spells_missing(std::string_view text);

// False too if it has a NUL byte.
bool is_utf8(std::string_view text);
// Throws BadLine unless it is.
void check_text(std::string_view text);

// For messages: quoted, escaped and cut to a readable length.
std::string shown(std::string_view text);
std::string listed(const Names& names);

}  // namespace cleave::data
