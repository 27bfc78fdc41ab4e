#include "engine/data/list_profile.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_set>

#include "formats/category.h"
#include "formats/list.h"
#include "framework/ir/type.h"

namespace cleave::data {
namespace {

// A column of long lists shows enough in its first rows.
constexpr size_t kMostEntries = 500'000;

struct Entries {
  std::span<const Cell> cells;
  char decimal;
};

// Whether most of some entries are so; the others are for training to report.
bool are_most(int64_t some, int64_t all) { return all > 0 && 100 * some >= 99 * all; }

bool is_written_as_float(const Cell& cell) {
  return cell.kind() == Cell::kFloat || cell.kind() == Cell::kDouble ||
         (cell.kind() == Cell::kText && cell.text().find_first_of(".e") != kNone);
}

// One that fills lists up stands in runs at their ends, and never between other entries.
std::string padding_of(const std::vector<Entries>& lists) {
  for (const std::string_view word : {"0", "-1", "<pad>", "<PAD>", "[PAD]", "PAD", "pad"}) {
    int64_t padded = 0;
    int64_t within = 0;
    for (const auto& [cells, decimal] : lists) {
      const Padding padding(word, decimal);
      const auto matches = [&](const Cell& entry) { return padding.matches(entry); };
      if (!matches(cells.front()) && !matches(cells.back()) && padded == 0) continue;
      const std::span<const Cell> rest = padding.strip(cells);
      padded += static_cast<int>(rest.size() + 1 < cells.size() &&
                                 (matches(cells.front()) || matches(cells.back())));
      within += static_cast<int>(std::ranges::any_of(rest, matches));
    }
    if (padded > 0 && 100 * padded >= std::ssize(lists) && 20 * within <= padded) {
      return std::string(word);
    }
  }
  return {};
}

// Where no cell shows a separator, any will do that no entry holds.
std::string separators_absent_from(const std::vector<Entries>& lists) {
  std::string separators(kListSeparators);
  for (const Entries& list : lists) {
    for (const Cell& entry : list.cells) {
      if (entry.kind() != Cell::kText) continue;
      std::erase_if(separators, [&](char c) { return entry.text().find(c) != kNone; });
    }
  }
  return separators;
}

// Whole numbers after a colon are more often part of a category, as in color:3, than its weight.
bool has_weights_in_text(const std::vector<Entries>& lists, Arena& arena) {
  int64_t entries = 0;
  int64_t weights = 0;
  bool has_fraction = false;
  for (const auto& [cells, decimal] : lists) {
    if (entries > 1000 && weights == 0) return false;
    const auto pairs = as_map(Cell::of_entries(Cell::kList, cells), decimal, arena).entries();
    for (size_t i = 1; i < pairs.size(); i += 2, ++entries) {
      weights += static_cast<int>(!pairs[i].is_missing());
      has_fraction |= !pairs[i].is_missing() && pairs[i].text().find(decimal) != kNone;
    }
  }
  return has_fraction && 2 * weights > entries;
}

void add_number(ListProfile& list, double number) {
  if (fits_float32(number)) list.numbers.push_back(number);
}

void judge_numbers(ListProfile& list, const std::vector<Entries>& lists) {
  int64_t entries = 0;
  int64_t floats = 0;
  bool ends_with_gaps = false;
  for (const auto& [cells, decimal] : lists) {
    if (entries > 1000 && list.numbers.empty()) return;
    ends_with_gaps |= cells.front().is_missing() || cells.back().is_missing();
    for (const Cell& entry : cells) {
      if (entry.is_missing()) continue;
      ++entries;
      const std::optional<double> number = number_of(entry, decimal);
      if (!number) continue;
      add_number(list, *number);
      floats += static_cast<int>(is_written_as_float(entry));
      list.has_fractions |= *number != std::trunc(*number);
    }
  }
  list.is_of_numbers = are_most(std::ssize(list.numbers), entries);
  if (!list.is_of_numbers || list.length == 0) return;
  const auto is_bit = [](double x) { return x == 0 || x == 1; };
  const bool are_bits = list.length > 1 && std::ranges::all_of(list.numbers, is_bit);
  const bool has_many_zeros = 4 * std::ranges::count(list.numbers, 0) > entries;
  // Ids pass through floats wherever some are missing, or are padded with NumPy's zeros.
  const bool may_be_ids = ends_with_gaps || !list.padding.empty();
  list.is_vector = list.has_fractions || are_bits ||
                   (!may_be_ids && (are_most(floats, entries) || has_many_zeros));
}

}  // namespace

bool has_recurring_words(const Profile& profile) {
  constexpr size_t kRowsThatTell = 5000;
  if (2 * (profile.with(',') + profile.with(';') + profile.with(' ')) < profile.cells) return false;
  std::unordered_set<int64_t> wholes;
  std::unordered_set<int64_t> words;
  size_t rows = 0;
  Arena arena;
  const std::string separator = profile.with(',') > 0 ? "," : profile.with(';') > 0 ? ";" : " ";
  for (const Cell& cell : profile.column->cells) {
    if (cell.kind() != Cell::kText || cell.is_missing() || is_bracketed(cell.text())) continue;
    wholes.insert(category_id(cell, 0));
    for (const Cell& word : as_list(cell, separator, arena).entries())
      words.insert(category_id(word, 0));
    if (++rows == kRowsThatTell) break;
  }
  return 3 * wholes.size() > rows && 3 * words.size() < wholes.size();
}

ListProfile list_profile_of(const Profile& profile, const std::string& given) {
  ListProfile list{.separators = given};
  for (const char separator : kListSeparators) {
    // 0,5 0,7 is a vector with decimal commas.
    if (separator == profile.sample->dialect.decimal && profile.with(' ') > 0) continue;
    if (list.separators.empty() && profile.with(separator) > 0) list.separators = {separator};
  }
  const std::string separators = list.separators.empty() ? " " : list.separators;

  Arena arena;
  std::vector<Entries> lists;
  std::vector<Entries> maps;
  std::map<size_t, int64_t> lengths;
  size_t entries = 0;
  for (size_t row = 0; row < profile.column->cells.size() && entries < kMostEntries; ++row) {
    try {
      const Cell cell = as_list(profile.column->cells[row], separators, arena);
      if (cell.entries().empty()) continue;
      (cell.kind() == Cell::kMap ? maps : lists)
          .push_back({cell.entries(),
                      decimal_within(profile.column->cells[row], profile.sample->decimals[row])});
      entries += cell.entries().size();
      ++lengths[cell.entries().size()];
    } catch (const BadLine&) {
      continue;  // it is reported when it is read
    }
  }
  list.has_weights = maps.size() > lists.size() || has_weights_in_text(lists, arena);
  if (list.separators.empty())
    list.separators = separators_absent_from(list.has_weights ? maps : lists);
  for (const auto& [length, count] : lengths) {
    list.longest = length;
    if (are_most(count, std::ssize(lists))) list.length = length;
  }
  if (!list.has_weights) {
    if (list.length > 0) list.padding = padding_of(lists);
    judge_numbers(list, lists);
    return list;
  }
  for (const auto& [cells, decimal] : lists) {
    maps.push_back(
        {as_map(Cell::of_entries(Cell::kList, cells), decimal, arena).entries(), decimal});
  }
  for (const auto& [cells, decimal] : maps) {
    for (size_t i = 1; i < cells.size(); i += 2)
      add_number(list, number_of(cells[i], decimal).value_or(1));
  }
  return list;
}

}  // namespace cleave::data
