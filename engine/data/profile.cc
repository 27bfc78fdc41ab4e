#include "engine/data/profile.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <regex>

#include "engine/data/record_reader.h"
#include "framework/base/hash.h"

namespace cleave::data {
namespace {

constexpr size_t kMostSources = 16;
constexpr int64_t kCriteoRows = 10'000;  // its roles are known
constexpr int64_t kMostBytes = 32 << 20;
constexpr size_t kLongestNumber = 24;
constexpr std::string_view kDigits = "0123456789";

bool consists_of(std::string_view text, std::string_view characters) {
  return !text.empty() && text.find_first_not_of(characters) == std::string_view::npos;
}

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

// A day, with or without a time. Where points divide it, the year is in full: 10.2.13 is a version.
bool is_date(std::string_view cell) {
  constexpr size_t kLongest = 48;
  static const std::regex date = [] {
    const std::string year = R"((19|20)\d\d)";
    const std::string month = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?";
    const Names forms{year + R"([-/.]\d\d?[-/.]\d\d?)", R"(\d\d?[-/.]\d\d?[-/.])" + year,
                      R"(\d\d?/\d\d?/\d\d)", R"(\d\d?[-/ ])" + month + R"([-/ ]\d{2,4})",
                      month + R"( \d\d?,? )" + year};
    return std::regex(fmt::format(R"(({})([ T,_:]+\d.*)?)", fmt::join(forms, "|")),
                      std::regex::icase);
  }();
  return cell.size() <= kLongest && std::regex_match(cell.begin(), cell.end(), date);
}

bool add_number(Profile& profile, std::string_view text, char decimal) {
  const std::optional<double> number = parse_number(text, decimal);
  if (!number) return false;
  if (std::abs(*number) > std::numeric_limits<float>::max()) return true;
  profile.plain.add(*number);
  const double logged = signed_log(*number);
  profile.logged.add(logged);
  if (*number != 0) profile.magnitudes.add(std::abs(logged));
  profile.fractions += static_cast<int>(*number != std::trunc(*number));
  const bool padded = text.size() > 1 && text[0] == '0' && consists_of(text, kDigits);
  profile.codes += static_cast<int>(padded || std::abs(*number) > 1e15);
  return true;
}

void add_text(Profile& profile, std::string_view cell) {
  for (const char separator : {'|', ',', ';', ' '}) {
    if (cell.find(separator) != std::string_view::npos) ++profile.cells_with[separator];
  }
  if (profile.cells <= Profile::kCellsTriedAsDates && is_date(cell)) ++profile.dates;
  if (cell.size() <= kLongestNumber && is_dressed_number(std::string(cell))) {
    if (profile.dressed_numbers++ == 0) profile.dressed_example = cell;
  } else if (cell.find_first_of(" ,;") != std::string_view::npos &&
             consists_of(cell, "0123456789 ,;")) {
    ++profile.lists;
  }
}

void add_cell(Profile& profile, std::string_view cell, char decimal, Cells& entries) {
  const bool missing = is_missing(cell);
  // "None" and "NA" are fair names for a class.
  if (!cell.empty() && profile.spelling.size() <= Profile::kMostClasses) {
    Spelling& spelling = profile.spelled[hash_bytes(cell)];
    if (spelling.count++ == 0) {
      const auto number = decimal == '.' ? std::nullopt : parse_number(cell, decimal);
      spelling.key = number ? fmt::format("{}", *number) : class_key(cell);
      profile.spelling.try_emplace(spelling.key, cell);
    }
  }
  if (missing) return;
  ++profile.cells;
  if (!profile.repeats && !profile.seen.insert(category_id(cell, 0)).second) {
    profile.repeats = true;
    profile.seen = {};
  }
  entries.assign(1, cell);
  if (has_marked_entries(cell) || (cell.starts_with('[') && cell.ends_with(']'))) {
    ++profile.lists;
    split_list(cell, ' ', entries);
  }
  profile.fewest_entries = std::min(profile.fewest_entries, entries.size());
  profile.most_entries = std::max(profile.most_entries, entries.size());
  bool numeric = true;
  for (const std::string_view entry : entries) numeric &= add_number(profile, entry, decimal);
  profile.numbers += static_cast<int>(numeric);
  profile.hashes += static_cast<int>(
      cell.size() >= 6 && std::ranges::all_of(cell, [](unsigned char c) { return isxdigit(c); }));
  if (!numeric && !has_marked_entries(cell)) add_text(profile, cell);
}

// Files after the first add no column, except in the slot format, where any line may.
void place_new_columns(const Layout& layout, bool may_add, Sample& sample,
                       std::vector<int>& places) {
  while (places.size() < layout.columns.size()) {
    const std::string& name = layout.columns[places.size()];
    const bool first_file = may_add && layout.format != "slot";
    int place = -1;
    if (!first_file) {
      const std::string key = column_key(name);
      const auto found = std::ranges::find_if(
          sample.columns, [&](const Profile& other) { return column_key(other.name) == key; });
      if (found != sample.columns.end()) place = static_cast<int>(found - sample.columns.begin());
    }
    if (place < 0 && (first_file || layout.format == "slot")) {
      place = static_cast<int>(sample.columns.size());
      sample.columns.push_back({.name = name});
    }
    places.push_back(place);
  }
}

}  // namespace

double signed_log(double x) { return std::copysign(std::log(1 + std::abs(x)), x); }

void Moments::add(double x) {
  const double step = x - mean;
  mean += step / ++count;
  squares += step * (x - mean);
  least = std::min(least, x);
  most = std::max(most, x);
}

double Moments::deviation() const { return count == 0 ? 0 : std::sqrt(squares / count); }

Names Sample::names() const {
  Names names;
  for (const Profile& column : columns) names.push_back(column.name);
  return names;
}

Sample take_sample(const Sources& sources, const ReadOptions& read, Expected expected,
                   int64_t most_rows) {
  check(read);
  Sample sample;
  std::string first_fault;
  const size_t stride = (sources.size() + kMostSources - 1) / kMostSources;
  const int64_t shares = std::min(sources.size(), kMostSources);
  for (size_t i = 0; i < sources.size(); i += sample.rows == 0 ? 1 : stride) {
    RecordReader reader(sources[i], read, expected);
    const std::shared_ptr<Layout>& layout = reader.layout();
    if (!layout) continue;
    const bool first = sample.columns.empty();
    if (first) sample.format = layout->format;
    if (sample.format == "criteo") most_rows = std::min(most_rows, kCriteoRows);
    std::vector<int> places;
    place_new_columns(*layout, first, sample, places);

    Record record;
    Cells cells;
    Cells entries;
    int64_t bytes = 0;
    for (int64_t rows = 0;
         rows < most_rows / shares && bytes < kMostBytes / shares && reader.next(record); ++rows) {
      bytes += std::ssize(record.text);
      try {
        check(record);
        layout->split(record.text, cells);
      } catch (const BadLine& error) {
        if (first_fault.empty()) {
          first_fault = fmt::format("{}: {}", place_in(sources[i], record.line), error.what());
        }
        continue;
      }
      place_new_columns(*layout, first, sample, places);
      for (size_t k = 0; k < places.size(); ++k) {
        if (places[k] >= 0) add_cell(sample.columns[places[k]], cells[k], layout->decimal, entries);
      }
      ++sample.rows;
    }
    expected.columns = sample.names();
  }
  if (sample.rows == 0 && !first_fault.empty()) throw Error(first_fault);
  return sample;
}

}  // namespace cleave::data
