#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "formats/column_names.h"
#include "formats/layout.h"

namespace cleave::data {

// A layout whose lines name their own columns. Those that a line lacks are missing.
class OpenLayout : public Layout {
 public:
  [[nodiscard]] bool is_open() const final { return true; }
  void add_columns(const Names& names) final;
  // Adds the columns that these lines have.
  void learn_from(Lines lines);

 protected:
  // Or -1, if the name goes to the row's new columns. Lines mostly keep to one order, so the column
  // after `previous` is tried first.
  int place_of(std::string_view name, int previous, Row& row) const;

 private:
  std::map<std::string, int, std::less<>> places_;
  ColumnIndex index_;
};

// Gathers the values of a line by their columns.
class Gathering {
 public:
  void clear() { entries_.clear(); }
  void add(int place, const Cell& value) {
    if (place >= 0) entries_.emplace_back(place, value);
  }
  // Sets the cell of each column that has any to what `make` gives for its values.
  void finish(Row& row, const std::function<Cell(std::span<const Cell>)>& make);

 private:
  std::vector<std::pair<int, Cell>> entries_;
};

}  // namespace cleave::data
