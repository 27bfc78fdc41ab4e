// Finds the separator, the header and the columns' names from a file's first lines.

#include <algorithm>
#include <map>
#include <set>

#include "formats/category.h"
#include "formats/column_names.h"
#include "formats/delimited.h"

namespace cleave::data {
namespace {

constexpr size_t kMostTitleRows = 20;

struct Fields {
  Names cells;
  int64_t line = 0;
  int64_t last_line = 0;

  [[nodiscard]] size_t filled() const { return cells.size() - std::ranges::count(cells, ""); }
};

// The first lines as they read with one separator.
struct Reading {
  char separator = ',';
  std::vector<Fields> rows;
  size_t width = 0;  // the commonest number of cells
  size_t rows_of_that_width = 0;

  [[nodiscard]] bool plausible() const {
    return width > 1 && 2 * rows_of_that_width >= rows.size();
  }
};

Reading read_with(char separator, Lines lines, const ReadOptions& options) {
  Delimited splitter(separator, options.quotes);
  Reading reading{.separator = separator};
  std::map<size_t, size_t> counts;
  Row row;
  for (size_t i = 0; i < lines.size(); ++i) {
    const int64_t first_line = lines[i].line;
    std::string text(lines[i].text);
    if (splitter.opens_quote(text)) {
      size_t ahead = i;
      const auto next = [&]() -> std::optional<std::string_view> {
        return ++ahead < lines.size() ? std::optional(lines[ahead].text) : std::nullopt;
      };
      std::optional<size_t> further;
      try {
        further = splitter.further_lines(text, next);
      } catch (const BadLine&) {
        further = 0;  // it is reported when it is read
      }
      if (!further) break;
      for (size_t k = 0; k < *further; ++k) (text += '\n') += lines[++i].text;
    }
    if (splitter.is_blank(text)) continue;
    splitter.split_any(text, row);
    Fields& fields = reading.rows.emplace_back(Fields{{}, first_line, lines[i].line});
    for (const Cell& cell : row.cells) fields.cells.emplace_back(cell.text());
    splitter.width = row.cells.size();
    ++counts[row.cells.size()];
  }
  for (const auto& [width, count] : counts) {
    if (count < reading.rows_of_that_width) continue;
    reading.width = width;
    reading.rows_of_that_width = count;
  }
  return reading;
}

// Whether a file that starts so holds one of an earlier file's columns, spaces and all.
bool is_one_column(std::string_view first, const Expected& expected) {
  const ColumnIndex known(expected.columns);
  Words words;
  split_words(first, words);
  const bool names_some =
      std::ranges::any_of(words, [&](auto word) { return known.contains(word); });
  return known.contains(first) ||
         (expected.columns.size() == 2 && expected.labels.size() == 1 && !names_some);
}

Reading find_separator(Lines lines, const ReadOptions& options, const Expected& expected) {
  // An earlier file's stands if it gives that file's columns, or those but for the labels.
  if (expected.dialect.separator) {
    Reading same = read_with(*expected.dialect.separator, lines, options);
    const size_t columns = expected.columns.size();
    const size_t labels = std::max<size_t>(expected.labels.size(), 1);
    if (same.rows_of_that_width == same.rows.size() &&
        (same.width == columns || (same.width + labels == columns && same.width > 1))) {
      return same;
    }
  }
  Reading best;
  for (const char separator : {'\t', '\1', ';', ',', '|'}) {
    Reading reading = read_with(separator, lines, options);
    if (!reading.plausible()) continue;
    if (separator == ',' && best.separator == ';' && best.width >= reading.width &&
        best.rows_of_that_width == reading.rows_of_that_width && best.width <= 2) {
      fail("both ';' and ',' could separate the columns; say which with --separator");
    }
    const bool as_regular = reading.rows_of_that_width == best.rows_of_that_width;
    if (reading.rows_of_that_width > best.rows_of_that_width ||
        (as_regular && best.separator == ';' && reading.width > best.width + 1)) {
      best = std::move(reading);
    }
  }
  // An IPv6 address has "::" too, but once.
  Reading colons = read_with(kTwoColons, lines, options);
  if (colons.plausible() &&
      (!best.plausible() ||
       (colons.width > 2 && colons.rows_of_that_width > best.rows_of_that_width))) {
    return colons;
  }
  if (best.plausible()) return best;
  if (expected.dialect.separator && is_one_column(lines[0].text, expected)) {
    return read_with(*expected.dialect.separator, lines, options);
  }
  Reading spaced = read_with(' ', lines, options);
  return spaced.plausible() ? spaced : read_with(',', lines, options);
}

bool is_number(std::string_view cell) { return parse_number(cell) || parse_number(cell, ','); }
bool is_text(std::string_view cell) { return !spells_missing(cell) && !is_number(cell); }

bool is_hash(std::string_view cell) {
  return cell.size() == 8 && cell.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// Tells titles, the header and data apart.
class Top {
 public:
  Top(const Reading& reading, const Expected& expected) : rows_(reading.rows) {
    width_ = reading.width;
    for (const Names* names : {&expected.names, &expected.columns}) {
      for (const std::string& name : *names) {
        if (is_text(name) && name != "last") known_.insert(column_key(name_and_type(name).first));
      }
    }
    std::vector<int> lead(width_);
    for (const Fields& row : std::span(rows_).subspan(rows_.size() / 2)) {
      for (size_t i = 0; i < width_ && row.cells.size() == width_; ++i) {
        // A hash is all digits by chance.
        const bool hash = is_hash(row.cells[i]) && row.cells[i].find('e') != std::string::npos;
        lead[i] += is_text(row.cells[i]) || hash ? -3 : static_cast<int>(is_number(row.cells[i]));
      }
    }
    for (size_t i = 0; i < width_; ++i) {
      if (lead[i] > 0) numeric_.push_back(i);
    }
  }

  // The header's row, if there is one. `certain` says that there is.
  [[nodiscard]] std::optional<size_t> header(bool certain) const {
    std::optional<size_t> by_look;
    for (size_t i = 0; i < std::min(rows_.size(), kMostTitleRows); ++i) {
      const Fields& row = rows_[i];
      if (!spans_the_table(row)) continue;
      if (has_known_names(row)) return i;
      const size_t words = words_among_numbers(row);
      if (words == 0 && !numeric_.empty()) break;
      const bool open = !by_look || rows_[*by_look].cells[0].starts_with('#');  // a comment
      if (open && words > 0 && words == numbers_filled(row)) by_look = i;
    }
    if (by_look) return by_look;
    const auto first = std::ranges::find_if(rows_, [&](auto& row) { return spans_the_table(row); });
    if (first == rows_.end()) return certain ? std::optional<size_t>(0) : std::nullopt;
    if (certain) return first - rows_.begin();
    if (could_be_header(*first)) {
      if (width_ == 1) {
        fail(
            "the lines do not divide into columns. Pass --separator or, if there is just one "
            "column, --header or --no-header");
      }
      fail("line {} could be a header or data; say which with --header or --no-header",
           first->line);
    }
    return std::nullopt;
  }

  // With no header to go by, only a lone text is a title. Anything else may be a damaged sample.
  [[nodiscard]] size_t first_sample() const {
    size_t i = 0;
    while (i + 1 < rows_.size() && width_ > 2 && rows_[i].filled() == 1 &&
           is_text(rows_[i].cells[0]) &&
           (rows_[i].cells.size() == 1 || words_among_numbers(rows_[i]) > 0)) {
      ++i;
    }
    return i;
  }

 private:
  // Titles and notes fill a cell or two, even where a spreadsheet has padded them.
  [[nodiscard]] bool spans_the_table(const Fields& row) const {
    // pandas gives its index no name.
    if (row.cells.size() == width_ && row.cells[0].empty() && row.filled() + 1 == width_)
      return true;
    return row.cells.size() + 1 >= width_ && row.filled() >= std::min<size_t>(width_, 3) &&
           (row.cells.size() >= width_ || 2 * row.filled() > width_);
  }

  [[nodiscard]] bool has_known_names(const Fields& row) const {
    const size_t count = std::ranges::count_if(row.cells, [&](const std::string& cell) {
      return known_.contains(column_key(name_and_type(cell).first));
    });
    // A column named "click" may also hold that word.
    return count > 0 && 2 * count >= std::min(known_.size(), row.cells.size()) && !recurs(row);
  }

  [[nodiscard]] bool recurs(const Fields& row) const {
    return std::ranges::any_of(rows_, [&](const Fields& other) {
      if (other.line <= row.line || other.cells == row.cells) return false;
      for (size_t i = 0; i < std::min(row.cells.size(), other.cells.size()); ++i) {
        if (is_text(row.cells[i]) && row.cells[i] == other.cells[i] &&
            words_among_numbers(row) == 0) {
          return true;
        }
      }
      return false;
    });
  }

  [[nodiscard]] size_t words_among_numbers(const Fields& row) const {
    return std::ranges::count_if(
        numeric_, [&](size_t i) { return i < row.cells.size() && is_text(row.cells[i]); });
  }

  [[nodiscard]] size_t numbers_filled(const Fields& row) const {
    return std::ranges::count_if(
        numeric_, [&](size_t i) { return i < row.cells.size() && !spells_missing(row.cells[i]); });
  }

  [[nodiscard]] bool could_be_header(const Fields& row) const {
    if (numeric_.empty()) return !recurs(row) && row.filled() == row.cells.size();
    // This is how pandas heads columns that have no names.
    bool counts_up = row.cells.size() >= 3;
    for (size_t i = 0; i < row.cells.size(); ++i) counts_up &= row.cells[i] == std::to_string(i);
    return counts_up || words_among_numbers(row) > 1;
  }

  std::span<const Fields> rows_;
  size_t width_;
  std::set<std::string> known_;
  std::vector<size_t> numeric_;
};

// Whether a column is empty from top to bottom.
bool is_empty(std::span<const Fields> rows, size_t column) {
  return std::ranges::all_of(rows, [&](const Fields& row) {
    return column >= row.cells.size() || row.cells[column].empty();
  });
}

Names numbered(size_t count) {
  Names names;
  for (size_t i = 1; i <= count; ++i) names.push_back(std::to_string(i));
  return names;
}

bool looks_like_criteo(std::span<const Fields> rows, size_t width, const Expected& expected) {
  const size_t columns = criteo_columns().size();
  if (width != columns && (width != columns + 1 || !is_empty(rows, columns))) return false;
  const auto is_criteo_name = [index = ColumnIndex(criteo_columns())](auto& name) {
    return index.find(name).value_or(0) > 0;
  };
  if (std::ranges::any_of(expected.names, is_criteo_name)) return true;
  const size_t fitting = std::ranges::count_if(rows, [&](const Fields& row) {
    if (row.cells.size() != width) return false;
    const auto hashes = std::span(row.cells).subspan(1 + kCriteoCounts, kCriteoCategories);
    return std::ranges::any_of(hashes, is_hash) &&
           std::ranges::all_of(hashes, [](auto& cell) { return cell.empty() || is_hash(cell); }) &&
           std::ranges::none_of(std::span(row.cells).first(1 + kCriteoCounts), is_text);
  });
  return 2 * fitting > rows.size();
}

// The names that fit this many fields: all of them, or all but the labels.
std::optional<Names> fit(Names names, const Names& labels, size_t width, bool last_is_empty) {
  if (names.size() == width || (names.size() + 1 == width && last_is_empty)) return names;
  for (const std::string& label : labels) {
    const std::optional<int> place = ColumnIndex(names).find(label);
    if (place) names.erase(names.begin() + *place);
  }
  return names.size() == width ? std::optional(names) : std::nullopt;
}

void check_label_is_gone(std::span<const Fields> samples, const Expected& expected) {
  std::set<std::string> classes;
  for (const std::string& name : expected.classes) classes.insert(class_key(name));
  if (classes == std::set<std::string>{"0", "1"}) classes.insert({"-1", "true", "false"});
  for (const size_t place : expected.label_places) {
    const auto has_label = [&](const Fields& row) {
      if (place >= row.cells.size()) return false;
      return classes.empty() ? is_number(row.cells[place])
                             : classes.contains(class_key(row.cells[place]));
    };
    if (!std::ranges::all_of(samples, has_label)) continue;
    fail(
        "the lines have a field fewer than those of training, and column {} may still be the "
        "label. Name this file's columns with --columns, from among {}",
        place + 1, listed(expected.columns));
  }
}

Names header_names(Names cells, std::span<const Fields> samples, size_t width) {
  while (!cells.empty() && cells.back().empty() && is_empty(samples, cells.size() - 1)) {
    cells.pop_back();
  }
  if (cells.size() < width && !is_empty(samples, cells.size()) && samples.size() > 1) {
    fail("the header has {} fields and the lines below it have {}; name the columns with --columns",
         cells.size(), width);
  }
  if (!cells.empty() && cells[0].starts_with('#') && cells[0].size() > 1) {
    cells[0] = trim(cells[0].substr(1));  // as NumPy writes a header
  }
  for (size_t i = 0; i < cells.size(); ++i) {
    check_text(cells[i]);
    if (cells[i].empty()) cells[i] = fmt::format("unnamed {}", i + 1);
  }
  return cells;
}

bool has_only(const Fields& header, const Names& names) {
  const ColumnIndex index(names);
  return std::ranges::all_of(header.cells, [&](auto& cell) { return index.contains(cell); });
}

// Whether it is unlikely that a sample equals this header.
bool is_of_words(const Fields& header) {
  return header.filled() > 1 && std::ranges::none_of(header.cells, is_number);
}

Names column_names(const Fields* header, std::span<const Fields> samples, size_t width,
                   const ReadOptions& options, const Expected& expected) {
  const bool last_is_empty = is_empty(samples, width - 1);
  // A header that has the given names knows their order in this file best.
  if (!options.columns.empty() && (header == nullptr || !has_only(*header, options.columns))) {
    if (auto names = fit(options.columns, expected.labels, width, last_is_empty)) return *names;
    fail("--columns has {} names, and the lines have {} fields", options.columns.size(), width);
  }
  const bool by_place = expected.columns == numbered(expected.columns.size());
  if (header != nullptr && (expected.columns.empty() || !by_place)) {
    return header_names(header->cells, samples, width);
  }
  if (options.format == "criteo" ||
      (expected.columns.empty() && looks_like_criteo(samples, width, expected))) {
    if (auto names = fit(criteo_columns(), {"label"}, width, last_is_empty)) return *names;
    fail("line {}: expected Criteo's 40 fields (label, I1 to I13, C1 to C26), got {}",
         samples.empty() ? 1 : samples[0].line, width);
  }
  if (expected.columns.empty()) {
    const bool ends_with_separator = last_is_empty && width > 1 && samples.size() > 1;
    return numbered(ends_with_separator ? width - 1 : width);
  }
  if (auto names = fit(expected.columns, expected.labels, width, last_is_empty)) {
    if (names->size() < expected.columns.size()) check_label_is_gone(samples, expected);
    return *names;
  }
  fail("expected {} fields ({}), got {}; name this file's columns with --columns",
       expected.columns.size(), listed(expected.columns), width);
}

// Whether a cell is like 33.737, whose point could also stand between thousands.
bool may_group_thousands(std::string_view cell) {
  if (cell.starts_with('-')) cell.remove_prefix(1);
  const size_t point = cell.find('.');
  return point >= 1 && point <= 3 && cell.size() == point + 4 && cell[0] != '0' &&
         parse_integer(cell.substr(0, point)) && parse_integer(cell.substr(point + 1));
}

// Where semicolons separate, 2,5 is how much of the world writes 2.5. But 1,234 could be either,
// and so could 1.234 after a file with decimal commas.
char find_decimal(std::span<const Fields> rows, char earlier) {
  char decimal = earlier;
  for (const Fields& row : rows) {
    for (const std::string& cell : row.cells) {
      const bool has_point = cell.find('.') != kNone && parse_number(cell);
      if (has_point && (earlier == '.' || !may_group_thousands(cell))) return '.';
      const size_t mark = cell.find(',');
      if (mark != kNone && cell.size() - mark != 4 && parse_number(cell, ',')) decimal = ',';
    }
  }
  return decimal;
}

// A column of 7, 912 and 33.737 is more likely counts than fractions, unless another number of the
// file shows that the point is its decimal mark.
void check_points(std::span<const Fields> rows, size_t width) {
  std::vector<const Fields*> grouped(width);
  std::vector<bool> whole(width);
  for (const Fields& row : rows) {
    for (size_t i = 0; i < std::min(width, row.cells.size()); ++i) {
      const std::string& cell = row.cells[i];
      if (!parse_number(cell)) continue;
      if (cell.find('.') == std::string::npos) {
        whole[i] = true;
      } else if (!may_group_thousands(cell)) {
        return;
      } else if (grouped[i] == nullptr) {
        grouped[i] = &row;
      }
    }
  }
  for (size_t i = 0; i < width; ++i) {
    if (grouped[i] == nullptr || !whole[i]) continue;
    fail(
        "line {}, column {}: the point in {} could be a decimal mark or stand between thousands. "
        "Pass --decimal . for the first, or else write such numbers without it",
        grouped[i]->line, i + 1, shown(grouped[i]->cells[i]));
  }
}

}  // namespace

std::unique_ptr<Layout> delimited_layout(Lines lines, const ReadOptions& options,
                                         const Expected& expected) {
  std::string separator = options.separator;
  if (lines.size() > 1 && lines[0].text.size() == 5 && lines[0].text.starts_with("sep=")) {
    if (separator.empty()) separator = lines[0].text.back();  // Excel's convention
    lines = lines.subspan(1);
  }
  const Reading reading =
      separator.empty() ? find_separator(lines, options, expected)
                        : read_with(separator == "::" ? kTwoColons : separator[0], lines, options);
  auto layout = std::make_unique<Delimited>(reading.separator, options.quotes);
  layout->format = "csv";
  layout->dialect.separator = reading.separator;
  layout->first_line = lines[0].line;
  if (reading.rows.empty()) return layout;

  Expected known = expected;
  const Names& given = options.format == "criteo" ? criteo_columns() : options.columns;
  known.names.insert(known.names.end(), given.begin(), given.end());
  const Top top(reading, known);
  std::optional<size_t> header;
  if (options.header != false) {
    header = top.header(options.header.has_value());
  } else if (is_of_words(reading.rows[0]) && has_only(reading.rows[0], options.columns)) {
    header = 0;  // the options were for another file
  }
  if (header && is_of_words(reading.rows[*header])) {
    layout->header = std::ranges::find(lines, reading.rows[*header].line, &Record::line)->text;
  }
  const auto samples = std::span(reading.rows).subspan(header ? *header + 1 : top.first_sample());
  layout->first_line = header ? reading.rows[*header].last_line + 1 : samples[0].line;
  // With no title either, the empty rows at the top are samples like the others.
  if (!header && samples.size() == reading.rows.size()) layout->first_line = lines[0].line;
  layout->columns = column_names(header ? &reading.rows[*header] : nullptr, samples, reading.width,
                                 options, expected);
  layout->width = std::max(reading.width, layout->columns.size());
  layout->has_empty_samples = expected.has_empty_samples;
  if (options.format == "criteo" && !has_criteo_features(layout->columns)) {
    fail("expected Criteo's columns (label, I1 to I13, C1 to C26), got {}",
         listed(layout->columns));
  }
  const bool is_settled = expected.dialect.separator == reading.separator;
  char& decimal = layout->dialect.decimal;
  if (!options.decimal.empty()) {
    decimal = options.decimal[0];
  } else if (reading.separator == ';' || reading.separator == '\t') {
    if (!is_settled) check_points(samples, reading.width);
    if (reading.separator == ';') {
      decimal = find_decimal(samples, is_settled ? expected.dialect.decimal : '.');
    }
  }
  return layout;
}

}  // namespace cleave::data
