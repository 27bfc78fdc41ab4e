#include "engine/data/cell.h"

#include <fast_float/fast_float.h>
#include <fmt/format.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <memory>
#include <span>

#include "framework/base/hash.h"

namespace cleave::data {
namespace {

constexpr double kLargestExactInteger = 9007199254740992.0;

// Text is looked at eight bytes at a time.
constexpr size_t kWordBytes = sizeof(uint64_t);
constexpr uint64_t kLowBits = 0x0101010101010101;
constexpr uint64_t kHighBits = 0x8080808080808080;

uint64_t word_at(std::string_view text) {
  uint64_t word = 0;
  std::memcpy(&word, text.data(), kWordBytes);
  return word;
}

bool has_zero_byte(uint64_t word) { return ((word - kLowBits) & ~word & kHighBits) != 0; }

bool is_ascii_without_nul(std::string_view text) {
  uint64_t bits = 0;
  for (; text.size() >= kWordBytes; text.remove_prefix(kWordBytes)) {
    bits |= word_at(text) | (word_at(text) - kLowBits);
  }
  for (const unsigned char c : text) bits |= c | (c - 1U);
  return (bits & kHighBits) == 0;
}

template <typename T>
std::optional<T> parse_integer(std::string_view text) {
  T value{};
  const char* last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, value);
  if (error != std::errc() || end != last) return std::nullopt;
  return value;
}

// A column with gaps passes through floats in most tools, which then write 260 as 260.0 or 2.6e+02.
// Hexadecimal such as 12e34567 has neither a point nor a plus.
bool may_be_float(std::string_view cell) {
  for (; cell.size() >= kWordBytes; cell.remove_prefix(kWordBytes)) {
    const uint64_t word = word_at(cell);
    if (has_zero_byte(word ^ (kLowBits * '.')) || has_zero_byte(word ^ (kLowBits * '+')))
      return true;
  }
  return std::ranges::any_of(cell, [](char c) { return c == '.' || c == '+'; });
}

std::string without_float_spelling(std::string_view cell) {
  const size_t point = cell.find('.');
  const std::optional<double> number = parse_number(cell);
  if (!number) return std::string(cell);
  if (point != 0 && point < cell.size() - 1 &&
      cell.find_first_not_of('0', point + 1) == std::string_view::npos) {
    return std::string(cell.substr(0, point));
  }
  const bool whole = std::abs(*number) < kLargestExactInteger && *number == std::trunc(*number);
  if (whole && cell.find_first_of("eE") != std::string_view::npos) {
    return std::to_string(static_cast<int64_t>(*number));
  }
  return std::string(cell);
}

[[gnu::noinline]] int64_t respelled_id(std::string_view cell, uint64_t column_seed) {
  if (may_be_float(cell)) return hash_bytes(without_float_spelling(cell), column_seed);
  if (const auto truth = parse_bool(cell)) cell = *truth ? "true" : "false";
  return hash_bytes(cell, column_seed);
}

std::string_view without_quotes(std::string_view text) {
  const bool quoted =
      text.size() >= 2 && text.front() == text.back() && (text[0] == '\'' || text[0] == '"');
  return quoted ? text.substr(1, text.size() - 2) : text;
}

}  // namespace

void split_words(std::string_view text, Cells& words) {
  words.clear();
  size_t start = 0;
  for (size_t i = 0; i <= text.size(); ++i) {
    if (i < text.size() && text[i] != ' ' && text[i] != '\t') continue;
    if (i > start) words.push_back(text.substr(start, i - start));
    start = i + 1;
  }
}

void split_list(std::string_view cell, char separator, Cells& entries) {
  const bool bracketed = cell.starts_with('[') && cell.ends_with(']');
  if (bracketed) {
    cell = cell.substr(1, cell.size() - 2);
    separator = cell.find(',') == std::string_view::npos ? separator : ',';
  } else if (has_marked_entries(cell)) {
    separator = kEntryMark;
  }
  entries.clear();
  while (!cell.empty()) {
    const size_t end = std::min(cell.find(separator), cell.size());
    const std::string_view entry = trim(cell.substr(0, end));
    if (!entry.empty()) entries.push_back(bracketed ? without_quotes(entry) : entry);
    cell.remove_prefix(std::min(end + 1, cell.size()));
  }
}

std::optional<double> parse_number(std::string_view cell, char decimal) {
  if (cell.size() > 1 && cell[0] == '+' && cell[1] != '-') cell.remove_prefix(1);
  double value = 0;
  const char* last = std::to_address(cell.end());
  const fast_float::parse_options options(fast_float::chars_format::general, decimal);
  const auto [end, error] =
      fast_float::from_chars_advanced(std::to_address(cell.begin()), last, value, options);
  if (error == std::errc::invalid_argument || end != last || std::isnan(value)) return std::nullopt;
  return value;
}

bool is_missing(std::string_view cell) {
  static constexpr std::array<std::string_view, 9> kWords{"?",    "na",   "n/a",  "#n/a", "nan",
                                                          "null", "none", "<na>", "\\n"};
  return cell.empty() ||
         (cell.size() <= 4 && std::ranges::find(kWords, lower_case(cell)) != kWords.end());
}

std::optional<bool> parse_bool(std::string_view cell) {
  const auto spells = [&](std::string_view word) {
    return std::ranges::equal(cell, word, {}, [](char c) { return c | ' '; });
  };
  if (spells("true")) return true;
  if (spells("false")) return false;
  return std::nullopt;
}

std::optional<int64_t> parse_id(std::string_view cell) {
  std::string whole;
  if (may_be_float(cell)) cell = whole = without_float_spelling(cell);
  if (cell.starts_with('-')) return parse_integer<int64_t>(cell);
  return parse_integer<uint64_t>(cell);
}

std::string column_key(std::string_view name) {
  std::string key = lower_case(name);
  constexpr std::string_view kNoBreakSpace = "\u00A0";
  for (size_t at = 0; (at = key.find(kNoBreakSpace, at)) != std::string::npos;) {
    key.erase(at, kNoBreakSpace.size());
  }
  std::erase_if(key, [](char c) { return c == ' ' || c == '\t' || c == '_' || c == '-'; });
  return key;
}

std::optional<int> find_column(const Names& columns, std::string_view name) {
  const std::string key = column_key(name);
  std::optional<int> found;
  for (int i = 0; i < std::ssize(columns); ++i) {
    if (column_key(columns[i]) != key) continue;
    if (found) {
      fail("columns {} and {} are both named {}; name the columns with --columns", *found + 1,
           i + 1, shown(name));
    }
    found = i;
  }
  return found;
}

std::optional<int> find_column_or_place(const Names& columns, std::string_view name) {
  const int count = static_cast<int>(columns.size());
  if (name.starts_with('-') && parse_integer<int>(name)) return std::nullopt;
  if (const auto found = find_column(columns, name)) return found;
  const int place = name == "last" ? count : parse_integer<int>(name).value_or(0);
  if (place < 1 || place > count) return std::nullopt;
  return place - 1;
}

std::string class_key(std::string_view cell) {
  if (cell.ends_with('.')) cell.remove_suffix(1);
  if (const auto number = parse_number(cell)) return fmt::format("{}", *number + 0.0);
  return lower_case(cell);
}

uint64_t column_seed(std::string_view column) { return hash_bytes(column_key(column)); }

int64_t category_id(std::string_view cell, uint64_t column_seed) {
  const bool may_be_bool = cell.size() == 4 || cell.size() == 5;
  if (may_be_bool || may_be_float(cell)) return respelled_id(cell, column_seed);
  return hash_bytes(cell, column_seed);
}

bool is_utf8(std::string_view text) {
  if (is_ascii_without_nul(text)) return true;
  if (text.find('\0') != std::string_view::npos) return false;

  thread_local const std::unique_ptr<void, int (*)(iconv_t)> converter(
      iconv_open("WCHAR_T", "UTF-8"), iconv_close);
  std::wstring wide(text.size(), L'\0');
  char* in = const_cast<char*>(text.data());
  char* out = reinterpret_cast<char*>(wide.data());
  size_t left = text.size();
  size_t room = wide.size() * sizeof(wchar_t);
  // iconv also takes the old, longer forms, which lie beyond Unicode.
  return iconv(converter.get(), &in, &left, &out, &room) != SIZE_MAX &&
         std::ranges::all_of(wide, [](wchar_t c) { return c <= 0x10FFFF; });
}

void check_text(std::string_view text) {
  if (!is_utf8(text)) {
    reject(
        "this {}; if it is text, name its encoding, as in --encoding cp1252 or --encoding utf-16",
        text.find('\0') == std::string_view::npos ? "is not UTF-8 text" : "has a NUL byte");
  }
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

std::string shown(std::string_view text) {
  constexpr size_t kLongest = 48;
  std::string part(text.substr(0, kLongest));
  const bool readable = is_utf8(part);
  for (char& c : part) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < ' ') c = ' ';
    if (byte > '~' && !readable) c = '?';
  }
  return fmt::format("'{}{}'", part, text.size() > kLongest ? "..." : "");
}

std::string listed(const Names& names) {
  constexpr size_t kMost = 30;
  if (names.size() <= kMost) return fmt::format("{}", fmt::join(names, ", "));
  return fmt::format("{}, ..., {}", fmt::join(std::span(names).first(kMost / 3), ", "),
                     names.back());
}

}  // namespace cleave::data
