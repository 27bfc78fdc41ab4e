#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "framework/ir/attrs.h"

namespace cleave::data {

// How files are laid out. What is left empty is found from each file's name and first lines; where
// those are ambiguous, the error names the option to set.
struct ReadOptions {
  std::string format;     // one of format_names()
  std::string separator;  // one character or "::"; " " stands for any run of spaces and tabs
  std::optional<bool> header;
  Names columns;               // the columns' names, in place of a header's
  std::string decimal;         // "." or ","
  std::string list_separator;  // between the entries of a list in one cell
  std::string slot_order;      // "slot:value" or "value:slot"
  std::string encoding;        // UTF-8 if empty
  int64_t skip_rows = 0;       // lines at the top of each file that are not read
  bool skip_bad_lines = false;
  std::optional<bool> quotes;  // whether a quote can enclose a cell
};

Names format_names();
// Throws unless every option has a value that it can have.
void check(const ReadOptions& options);

// What was found in a file of cells between separators.
struct Dialect {
  std::optional<char> separator;
  char decimal = '.';
};

}  // namespace cleave::data
