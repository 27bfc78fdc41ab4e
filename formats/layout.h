#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "formats/cell.h"
#include "formats/read_options.h"

namespace cleave::data {

// The text of one sample: a line or, where a quoted cell spans them, several.
struct Record {
  std::string_view text;
  int64_t line = 0;
  std::string_view fault{};  // why it is no sample, though it may read as one
};

using Lines = std::span<const Record>;

// What is known before a file is opened. It helps to tell a header from data, names the columns of
// a file that has none, and settles what a short file leaves open.
struct Expected {
  Names names;    // some that the user mentioned
  Names columns;  // all those of an earlier file, in order
  Names lists;    // those that hold lists or maps
  Names labels;   // that a file may lack
  // A file with no header that is one column short may lack one that is ignored, and not its label.
  // The label would then be at one of these places, and among these classes or else a number.
  std::vector<int> label_places;
  Names classes;
  Dialect dialect;  // of that file
  // Whether a row with every cell empty is a sample, and not a blank one.
  bool has_empty_samples = false;
};

// The cells of one sample, and the memory that they need. They last until it is filled again.
struct Row {
  Cells cells;
  Arena arena;
  Names new_columns;  // that the line names, and its layout does not have

  void clear() {
    cells.clear();
    arena.clear();
    new_columns.clear();
  }
};

// How one file's records divide into named cells. Any number of threads can split at once.
class Layout {
 public:
  virtual ~Layout() = default;

  // A cell for each column. Throws BadLine.
  virtual void split(std::string_view text, Row& row) const = 0;
  [[nodiscard]] virtual bool is_blank(std::string_view text) const { return trim(text).empty(); }
  // Whether each line names its own columns, so that any line may bring a new one.
  [[nodiscard]] virtual bool is_open() const { return false; }
  // Those that one line names.
  virtual void add_columns(const Names& /*names*/) {}

  std::string format;
  Names columns;
  std::string header;  // its line, if it is made of words
  Dialect dialect;
  int64_t first_line = 1;  // titles and the header come before it
};

// The layout of a file with this name that starts with these lines.
std::unique_ptr<Layout> find_layout(const std::string& name, Lines lines, ReadOptions options,
                                    const Expected& expected);

// Each format's own.
std::unique_ptr<Layout> delimited_layout(Lines lines, const ReadOptions& options,
                                         const Expected& expected);
std::unique_ptr<Layout> libsvm_layout(const std::string& format);
std::unique_ptr<Layout> slot_layout(Lines lines, const ReadOptions& options);
std::unique_ptr<Layout> vw_layout(Lines lines);
std::unique_ptr<Layout> json_layout(Lines lines, const Expected& expected);

// Whether objects of numbers, with so many distinct keys among so many entries, are maps of weights
// and not records: the usual one has under half of the keys.
inline bool are_maps(size_t objects, size_t keys, size_t entries) {
  return keys * objects > 2 * entries;
}

// Vowpal Wabbit's columns besides "label" and the namespaces.
inline constexpr std::string_view kImportanceColumn = "importance";
inline constexpr std::string_view kTagColumn = "tag";

}  // namespace cleave::data
