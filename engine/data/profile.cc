#include "engine/data/profile.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <cmath>

#include "formats/category.h"
#include "formats/list.h"
#include "formats/moment.h"

namespace cleave::data {
namespace {

constexpr size_t kLongestNumber = 24;
constexpr int64_t kCellsTriedAsDates = 100;

// A number written for people: with grouped thousands, another decimal mark, a currency or a unit.
bool is_dressed_number(std::string text) {
  for (const std::string_view no_break_space : {"\u00A0", "\u202F"}) {
    for (size_t at = 0; (at = text.find(no_break_space, at)) != std::string::npos;) {
      text.replace(at, no_break_space.size(), " ");
    }
  }
  const std::string_view cell = text;
  const size_t first = cell.find_first_of(kDigits);
  if (first == std::string_view::npos) return false;
  const size_t last = cell.find_last_of(kDigits);
  const std::string_view before = trim(cell.substr(0, first));
  const std::string_view after = cell.substr(last + 1);
  const std::string_view digits = cell.substr(first, last + 1 - first);
  const bool unit = after.size() <= 5 && after.starts_with(' ');
  if (!(before.empty() || consists_of(before, "-($€£¥−")) ||
      !(after.empty() || unit || consists_of(after, "%)-€"))) {
    return false;
  }
  std::string bare;
  for (size_t i = 0; i < digits.size(); ++i) {
    const size_t run = std::min(digits.find_first_not_of(kDigits, i + 1), digits.size()) - i - 1;
    const bool groups =
        run == 3 && (i <= 3 || bare.size() < i) && consists_of(digits.substr(i, 1), ",.' ");
    if (!groups) bare += digits[i];
  }
  return consists_of(bare, "0123456789.,") && (parse_number(bare) || parse_number(bare, ','));
}

// Whether it is numbers between separators, such as 3 9 4 or 0.5;-0.25.
bool is_numbers(std::string_view text, char decimal, Arena& arena) {
  if (!consists_of(text, "0123456789 ,;|^.+-eE\n")) return false;
  arena.clear();
  const Cell list = as_list(Cell::of_text(text), decimal == ',' ? "|^; ," : kListSeparators, arena);
  return std::ranges::all_of(list.entries(), [&](const Cell& entry) {
    return entry.text().empty() || parse_number(entry.text(), decimal);
  });
}

class Profiler {
 public:
  explicit Profiler(Profile& profile) : profile_(profile) {}

  void add(const Cell& cell, char decimal) {
    double& value = profile_.values.emplace_back(NAN);
    if (cell.is_empty()) return;
    ++profile_.cells;
    profile_.repeats = profile_.repeats || !seen_.insert(category_id(cell, 0)).second;
    const bool is_text = cell.kind() == Cell::kText;
    if (cell.has_entries()) {
      ++profile_.lists;
    } else if (cell.kind() == Cell::kUnknown) {
      ++profile_.unknown;
    } else if (cell.kind() == Cell::kMoment) {
      ++profile_.dates;
    } else if (is_text && parse_bool(cell.text())) {
      return;  // a category, unless the user says otherwise
    } else if (const std::optional<double> number = number_of(cell, decimal)) {
      add_number(cell, *number, value);
    } else if (is_text) {
      add_text(cell.text(), decimal);
    }
    const auto is_hexadecimal = [](unsigned char c) { return isxdigit(c) != 0; };
    profile_.hashes += static_cast<int>(is_text && cell.text().size() >= 6 &&
                                        std::ranges::all_of(cell.text(), is_hexadecimal));
  }

 private:
  void add_number(const Cell& cell, double number, double& value) {
    ++profile_.numbers;
    if (std::abs(number) > std::numeric_limits<float>::max()) return;
    value = number;
    const std::string_view text = cell.kind() == Cell::kText ? cell.text() : "";
    const bool padded = text.size() > 1 && text[0] == '0' && consists_of(text, kDigits);
    profile_.fractions += static_cast<int>(number != std::trunc(number));
    profile_.codes += static_cast<int>(padded || std::abs(number) > 1e15);
  }

  void add_text(std::string_view text, char decimal) {
    if (is_bracketed(text) && (text[0] == '[' || text.find_first_of(",:") != kNone)) {
      ++profile_.lists;
      return;
    }
    bool has_separator = false;
    const auto may_separate = [](char c) { return c < '0' || c == ';' || c == '|' || c == '^'; };
    for (size_t i = 0; i < kListSeparators.size() && std::ranges::any_of(text, may_separate); ++i) {
      if (text.find(kListSeparators[i]) == kNone) continue;
      ++profile_.cells_with[kListSeparators[i]];
      has_separator = true;
    }
    // Once a column has shown other text, these tests would only cost time.
    if (profile_.cells <= kCellsTriedAsDates || 2 * profile_.dates >= profile_.cells) {
      if (parse_moment(text, TimeFormat::kDayFirst) || parse_moment(text) ||
          is_missing_moment(Cell::of_text(text)))
        ++profile_.dates;
    }
    const bool all_are_numbers = profile_.numbers + profile_.dressed_numbers + 1 == profile_.cells;
    if ((all_are_numbers || has_separator) && text.size() <= kLongestNumber &&
        is_dressed_number(std::string(text))) {
      if (profile_.dressed_numbers++ == 0) profile_.dressed_example = text;
    } else if (has_separator &&
               is_numbers(text, decimal_within(Cell::of_text(text), decimal), arena_)) {
      ++profile_.lists;
    }
  }

  Profile& profile_;
  absl::flat_hash_set<int64_t> seen_;  // until one repeats
  Arena arena_;
};

}  // namespace

Profile profile_of(const Sample& sample, int place) {
  const SampleColumn& column = sample.columns[place];
  Profile profile{.sample = &sample, .column = &column};
  profile.values.reserve(column.cells.size());
  Profiler profiler(profile);
  for (size_t row = 0; row < column.cells.size(); ++row) {
    profiler.add(column.cells[row], sample.decimals[row]);
  }
  return profile;
}

bool Profile::holds_numbers() const {
  return numbers == cells || (4 * numbers >= 3 * cells && hashes < cells);
}

int64_t Profile::with(char separator) const {
  const auto found = cells_with.find(separator);
  return found == cells_with.end() ? 0 : found->second;
}

std::vector<double> Profile::present_values() const {
  std::vector<double> present = values;
  std::erase_if(present, [](double value) { return std::isnan(value); });
  return present;
}

Classes Profile::classes() const {
  Classes classes;
  std::unordered_map<std::string, Class*> known;
  for (size_t row = 0; row < column->cells.size() && classes.size() <= kMostClasses; ++row) {
    // "None" and "NA" are fair names for a class.
    const auto [found, is_new] = known.try_emplace(text_of(column->cells[row]));
    if (found->first.empty()) continue;
    if (is_new) {
      const std::string key = class_key(column->cells[row], sample->decimals[row]);
      found->second = &classes.try_emplace(key, Class{found->first}).first->second;
    }
    ++found->second->count;
  }
  return classes;
}

}  // namespace cleave::data
