#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "engine/data/cell.h"
#include "engine/data/read_options.h"

namespace cleave::data {

// The text of one sample: a line or, where a quoted cell spans them, several.
struct Record {
  std::string text;
  int64_t line = 0;
  std::string_view fault{};  // why it is no sample, though it may read as one
};

// What is known of the columns before a file is opened. It helps to tell a header from data, and
// names the columns of a file that has none.
struct Expected {
  Names names;    // some that the user mentioned
  Names columns;  // all those of an earlier file, in order
  std::string label;
};

// How one file's records divide into named cells.
class Layout {
 public:
  virtual ~Layout() = default;

  // One cell per column, valid until the next call. May rewrite the text. Throws BadLine.
  virtual void split(std::string& text, Cells& cells) = 0;
  // Given whether a line starts inside a quoted cell, tells whether it ends inside one.
  [[nodiscard]] virtual bool ends_in_quotes(std::string_view /*line*/, bool /*inside*/) const {
    return false;
  }
  [[nodiscard]] virtual bool is_blank(std::string_view text) const { return trim(text).empty(); }
  // The place of a column's cell.
  virtual std::optional<int> find(std::string_view name) { return find_column(columns, name); }

  std::string format;
  Names columns;       // in the slot format these grow as new slots turn up
  std::string header;  // its line, if it is made of words
  char decimal = '.';
  int64_t first_line = 1;  // titles and the header come before it
};

// The layout of a file that starts with these lines.
using Lines = std::span<const Record>;
std::unique_ptr<Layout> delimited_layout(Lines lines, const ReadOptions& options,
                                         const Expected& expected);
std::unique_ptr<Layout> table_layout(Names columns);
// For options.format libsvm, libffm or slot.
std::unique_ptr<Layout> entry_layout(Lines lines, const ReadOptions& options,
                                     const Expected& expected);
// One of those three, or empty if the lines are none of them.
std::string entry_format_of(Lines lines, const Expected& expected);

// label, I1 to I13, C1 to C26.
const Names& criteo_columns();
inline constexpr int kCriteoCounts = 13;
inline constexpr int kCriteoCategories = 26;

// The columns of libsvm and libffm besides "label". A list's values are named after it.
inline constexpr std::string_view kFeaturesColumn = "features";
inline constexpr std::string_view kWeightsSuffix = ".weights";

}  // namespace cleave::data
