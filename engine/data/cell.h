#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "framework/base/error.h"
#include "framework/ir/attrs.h"

// What the text of one cell means.
namespace cleave::data {

using Cells = std::vector<std::string_view>;

// A fault of one line, which may be skipped on request. The reader adds the file and the line.
class BadLine : public Error {
 public:
  using Error::Error;
};

template <typename... Args>
[[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) {
  throw BadLine(fmt::format(format, std::forward<Args>(args)...));
}

// Formats that have lists of their own (repeated slots, Arrow lists) put this before each entry.
inline constexpr char kEntryMark = '\x1F';

inline bool has_marked_entries(std::string_view cell) { return cell.starts_with(kEntryMark); }

inline std::string_view trim(std::string_view text) {
  while (!text.empty() && (text.front() == ' ' || text.front() == '\t')) text.remove_prefix(1);
  while (!text.empty() && (text.back() == ' ' || text.back() == '\t')) text.remove_suffix(1);
  return text;
}

// The parts between runs of spaces and tabs.
void split_words(std::string_view text, Cells& words);
// The entries of a list, which may stand in [square brackets]. With no separator, there is one.
void split_list(std::string_view cell, char separator, Cells& entries);

// A number as C writes it, with `decimal` for the point. It may be infinite.
std::optional<double> parse_number(std::string_view cell, char decimal = '.');
// True for "", "?", "NA", "N/A", "#N/A", "<NA>", "NaN", "null", "None" and "\N", in any case.
bool is_missing(std::string_view cell);
// "true" or "false" in any letter case.
std::optional<bool> parse_bool(std::string_view cell);
// An integer from -2^63 to 2^64 - 1, by its bits. 260.0 is 260.
std::optional<int64_t> parse_id(std::string_view cell);

// The form in which names are compared: lower case, without spaces, '_' and '-'.
std::string column_key(std::string_view name);
// The place of the column with that name. Throws if there are two.
std::optional<int> find_column(const Names& columns, std::string_view name);
// The same, but a name that no column has may be a place, counted from 1, or "last".
std::optional<int> find_column_or_place(const Names& columns, std::string_view name);

// The form in which labels are compared: lower case, without a final full stop, and 1.0 as 1.
std::string class_key(std::string_view cell);

// Ids are saved in models, so these two never change.
uint64_t column_seed(std::string_view column);
int64_t category_id(std::string_view cell, uint64_t column_seed);

// False too if it has a NUL byte.
bool is_utf8(std::string_view text);
// Throws BadLine unless it is.
void check_text(std::string_view text);
std::string lower_case(std::string_view text);

// For messages: quoted, escaped and cut to a readable length.
std::string shown(std::string_view text);
std::string listed(const Names& names);

}  // namespace cleave::data
