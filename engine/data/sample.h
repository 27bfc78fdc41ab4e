#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "formats/column_names.h"
#include "formats/layout.h"
#include "formats/source.h"

namespace cleave::data {

struct SampleColumn {
  std::string name;
  Cells cells;                 // one for each row
  bool is_optional = false;    // some file lacks it
  bool is_one_folder = false;  // a partition that has the same value for all files
};

// Some rows of the data, as typed columns.
struct Sample {
  std::string format;  // of the first source that has any
  Names fields;        // that source's own columns, which come first
  Dialect dialect;
  bool is_criteo = false;

  std::vector<SampleColumn> columns;
  ColumnIndex index;
  std::vector<char> decimals;  // each row's decimal mark
  std::unique_ptr<Arena> arena = std::make_unique<Arena>();
  bool has_all_rows = true;
  bool has_all_columns = true;  // one that is empty here is empty throughout
  bool starts_a_stream = false;

  [[nodiscard]] int64_t rows() const { return std::ssize(decimals); }
  [[nodiscard]] Names names() const;
};

// Takes rows from the starts of up to 16 sources, and from the start of any that has a new column.
// With `searches`, it also reads on for rows that fill the columns which are empty in those. It
// passes over bad lines, which are reported when the data is read.
Sample take_sample(const Sources& sources, const ReadOptions& read, Expected expected,
                   int64_t most_rows, bool searches);

}  // namespace cleave::data
