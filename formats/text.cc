#include "formats/text.h"

#include <absl/strings/str_replace.h>
#include <fast_float/fast_float.h>
#include <fmt/format.h>
#include <simdjson.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <memory>
#include <span>

namespace cleave::data {
namespace {

char lower(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; }

bool spells(std::string_view text, std::string_view word) {
  return std::ranges::equal(text, word, {}, lower);
}

template <typename T>
std::optional<T> parse_whole(std::string_view text, int base = 10) {
  T value{};
  const char* last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, value, base);
  if (error != std::errc() || end != last) return std::nullopt;
  return value;
}

void append_code_point(std::string& text, int32_t point) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(point, bytes.data()));
}

}  // namespace

void split_words(std::string_view text, Words& words) {
  words.clear();
  size_t start = 0;
  for (size_t i = 0; i <= text.size(); ++i) {
    if (i < text.size() && text[i] != ' ' && text[i] != '\t') continue;
    if (i > start) words.push_back(text.substr(start, i - start));
    start = i + 1;
  }
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(), lower);
  return result;
}

std::string with_line_feeds(std::string text) {
  if (text.find('\r') == kNone) return text;
  return absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
}

std::string composed(std::string_view text) {
  // All code points below U+0300, and the common Chinese ones, are in that form already.
  const auto may_change = [](unsigned char c) { return c >= 0xCC && (c < 0xE4 || c > 0xE9); };
  if (std::ranges::none_of(text, may_change)) return std::string(text);
  utf8proc_uint8_t* result = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                   &result, static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<void, void (*)(void*)> owned(result, std::free);
  return size < 0 ? std::string(text) : std::string(result, result + size);
}

std::string uuid_text(std::string_view bytes) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) {
    if (text.size() >= 8 && text.size() <= 23 && text.size() % 5 == 3) text += '-';
    text += {kHex[byte / 16], kHex[byte % 16]};
  }
  return text;
}

std::string unescaped(std::string_view content, bool is_bytes) {
  std::string text;
  int32_t high_surrogate = 0;
  for (size_t i = 0; i < content.size(); ++i) {
    if (content[i] != '\\' || i + 1 == content.size()) {
      text += content[i];
      continue;
    }
    const char kind = content[++i];
    const size_t digits = kind == 'x' ? 2 : kind == 'u' ? 4 : kind == 'U' ? 8 : 0;
    const auto point = parse_whole<int32_t>(content.substr(i + 1, digits), 16);
    if (!point) {
      constexpr std::string_view kLetters = "ntrbf\\'\"/";
      const size_t known = kLetters.find(kind);
      text += known == kNone ? std::string{'\\', kind} : std::string{"\n\t\r\b\f\\'\"/"[known]};
      continue;
    }
    i += digits;
    if (is_bytes) {
      text += static_cast<char>(*point);
    } else if (*point >= 0xD800 && *point < 0xDC00) {
      high_surrogate = *point - 0xD800;
    } else {
      const bool low = *point >= 0xDC00 && *point < 0xE000;
      append_code_point(text, low ? 0x10000 + (high_surrogate * 0x400) + *point - 0xDC00 : *point);
    }
  }
  return text;
}

std::optional<double> parse_number(std::string_view text, char decimal) {
  if (text.size() > 1 && text[0] == '+' && text[1] != '-') text.remove_prefix(1);
  double value = 0;
  const char* last = std::to_address(text.end());
  const fast_float::parse_options options(fast_float::chars_format::general, decimal);
  const auto [end, error] =
      fast_float::from_chars_advanced(std::to_address(text.begin()), last, value, options);
  if (error == std::errc::invalid_argument || end != last || std::isnan(value)) return std::nullopt;
  return value;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  if (text.starts_with('-')) return parse_whole<int64_t>(text);
  return parse_whole<uint64_t>(text);
}

std::optional<bool> parse_bool(std::string_view text) {
  if (spells(text, "true")) return true;
  if (spells(text, "false")) return false;
  return std::nullopt;
}

bool spells_missing(std::string_view text) {
  static constexpr std::array<std::string_view, 10> kWords{"?",    "na",   "n/a",  "#n/a", "nan",
                                                           "null", "none", "<na>", "\\n",  "nat"};
  return text.empty() ||
         (text.size() <= 4 && !is_digit(text.back()) &&
          std::ranges::any_of(kWords, [&](std::string_view word) { return spells(text, word); }));
}

bool is_utf8(std::string_view text) {
  return text.find('\0') == kNone && simdjson::validate_utf8(text);
}

void check_text(std::string_view text) {
  if (!is_utf8(text)) {
    reject(
        "this {}; if it is text, name its encoding, as in --encoding cp1252 or --encoding utf-16",
        text.find('\0') == kNone ? "is not UTF-8 text" : "has a NUL byte");
  }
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
