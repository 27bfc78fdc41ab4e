#pragma once

#include <string_view>

#include "formats/cell.h"

// Lists, vectors and maps that are written in one cell.
namespace cleave::data {

// Those that people use, the least likely first to be part of an entry. Hive's is the first.
inline constexpr std::string_view kListSeparators = "\2|^,; ";

// Whether it stands in brackets, as Python, NumPy, JSON or SQL write a list or a map.
bool is_bracketed(std::string_view text);

// A list or a map with the cell's entries. Text with no brackets is split at the first of the
// separators that it has, and any other single value is a list of one.
Cell as_list(const Cell& cell, std::string_view separators, Arena& arena);

// The mark of the numbers in a list. pandas writes those with points, whatever the file's mark is.
char decimal_within(const Cell& cell, char decimal);

// The entry with which lists are filled up to one length.
class Padding {
 public:
  Padding(std::string_view word, char decimal);

  [[nodiscard]] bool matches(const Cell& entry) const;
  // Without it, or a missing entry, at either end.
  [[nodiscard]] std::span<const Cell> strip(std::span<const Cell> entries) const;

 private:
  int64_t id_;
  char decimal_;
};

// A list as a map. An entry such as tag:0.25 has that weight, and any other has none.
Cell as_map(const Cell& list, char decimal, Arena& arena);

}  // namespace cleave::data
