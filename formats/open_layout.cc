#include "formats/open_layout.h"

#include <algorithm>

namespace cleave::data {

void OpenLayout::add_columns(const Names& names) {
  constexpr size_t kMostColumns = 10'000;
  for (const std::string& name : names) {
    const int place = index_.find(name).value_or(columns.size());
    if (place == kMostColumns) {
      fail("there are more than {} {}", kMostColumns,
           format == "slot" ? "slots; check --slot-order"
                            : "columns; if the keys of an object are data, name it in --lists");
    }
    if (place == std::ssize(columns)) {
      index_.add(name);
      columns.push_back(name);
    } else if (columns[place] != name && std::ranges::count(names, columns[place]) > 0 &&
               format != "slot") {
      fail("a line has both {} and {}, which count as one name", shown(columns[place]),
           shown(name));
    }
    places_.emplace(name, place);
  }
}

void OpenLayout::learn_from(Lines lines) {
  Row row;
  for (const Record& line : lines) {
    try {
      check_text(line.text);
      if (!is_blank(line.text)) split(line.text, row);
    } catch (const BadLine&) {
      continue;  // it is reported when it is read
    }
    add_columns(row.new_columns);
  }
}

int OpenLayout::place_of(std::string_view name, int previous, Row& row) const {
  for (const int guess : {previous + 1, previous}) {
    if (guess >= 0 && guess < std::ssize(columns) && columns[guess] == name) return guess;
  }
  if (const auto known = places_.find(name); known != places_.end()) return known->second;
  if (const auto alike = index_.find(name)) return *alike;
  row.new_columns.emplace_back(name);
  return -1;
}

void Gathering::finish(Row& row, const std::function<Cell(std::span<const Cell>)>& make) {
  const auto place_of = &std::pair<int, Cell>::first;
  if (!std::ranges::is_sorted(entries_, {}, place_of)) {
    std::ranges::stable_sort(entries_, {}, place_of);
  }
  const std::span<Cell> values = row.arena.allocate(entries_.size());
  for (size_t first = 0, i = 0; i < entries_.size(); ++i) {
    values[i] = entries_[i].second;
    if (i + 1 < entries_.size() && entries_[i + 1].first == entries_[i].first) continue;
    row.cells[entries_[i].first] = make(values.subspan(first, i + 1 - first));
    first = i + 1;
  }
}

}  // namespace cleave::data
