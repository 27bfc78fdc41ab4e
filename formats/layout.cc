// Tells the formats of text apart.
#include "formats/layout.h"

#include <algorithm>
#include <filesystem>
#include <map>

#include "formats/column_names.h"

namespace cleave::data {
namespace {

std::string_view format_by_name(const std::string& name) {
  std::filesystem::path path = lower_case(name);
  if (path.extension() == ".gz" || path.extension() == ".zst") path = path.stem();
  const std::string extension = path.extension();
  if (extension == ".csv" || extension == ".tsv") return "csv";
  if (extension == ".libsvm" || extension == ".svm") return "libsvm";
  if (extension == ".libffm" || extension == ".ffm") return "libffm";
  if (extension == ".jsonl" || extension == ".ndjson") return "jsonl";
  if (extension == ".vw") return "vw";
  return extension == ".slot" ? "slot" : "";
}

bool is_json(Lines lines) {
  std::string start;
  for (const Record& line : lines.first(std::min<size_t>(lines.size(), 3))) {
    start += trim(line.text).substr(0, 16);
  }
  std::erase(start, ' ');
  return start.starts_with("{\"") || start.starts_with("[{\"") || start.starts_with("{}");
}

// A table with bars between its cells has spaces on both sides of each, or on neither.
bool is_vw_line(std::string_view text, Words& words) {
  const size_t bar = text.find('|');
  if (bar == kNone) return false;
  split_words(text.substr(0, bar), words);
  const bool has_tag = !words.empty() && words.back().starts_with('\'');
  if (bar > 0 && text[bar - 1] != ' ' && !has_tag) return false;
  const auto is_label = [](std::string_view word) { return consists_of(word, "0123456789+-.,eE"); };
  if (words.size() > 4 || !std::all_of(words.begin(), words.end() - (has_tag ? 1 : 0), is_label)) {
    return false;
  }
  split_words(text.substr(bar), words);
  const auto opens_namespace = [](std::string_view word) { return word[0] == '|'; };
  const auto is_named = [](std::string_view word) { return word[0] == '|' && word.size() > 1; };
  return words.size() > 1 && (std::ranges::count_if(words, opens_namespace) == 1 ||
                              std::ranges::any_of(words, is_named));
}

// Nothing for a line that tells nothing, and "csv" for one of no other format.
std::string_view format_of_line(std::string_view text, const Expected& expected, Words& words) {
  if (is_vw_line(text, words)) return "vw";
  split_words(text.substr(0, text.find('#')), words);
  if (words.empty() || (words.size() == 1 && parse_number(words[0]))) return {};
  const auto is_entry = [](std::string_view word) {
    return word.find(':') != kNone && word.find("::") == kNone && word.find_first_of(",;") == kNone;
  };
  if (!std::all_of(words.begin() + 1, words.end(), is_entry)) return "csv";
  const bool two_colons = std::ranges::count(words.back(), ':') == 2;
  const bool has_labels =
      words.size() > 1 && consists_of(words[0], "0123456789,") && is_digit(words[0].back());
  if (parse_number(words[0]) || has_labels || (two_colons && is_entry(words[0]))) {
    return two_colons ? "libffm" : "libsvm";
  }
  if (!is_entry(words[0])) return "csv";
  // With no label, a line of libsvm looks like one of slots.
  const bool after_libsvm = expected.columns.size() > 2 && expected.columns[1] == kFeaturesColumn &&
                            expected.columns[2].ends_with(kWeightsSuffix);
  return after_libsvm ? "libsvm" : "slot";
}

std::string_view format_of_lines(Lines lines, const Expected& expected) {
  std::map<std::string_view, size_t> votes;
  Words words;
  for (const Record& line : lines) ++votes[format_of_line(line.text, expected, words)];
  const size_t voters = lines.size() - votes[""];
  if (format_of_line(lines[0].text, expected, words) == "csv") votes.erase("vw");  // a header
  for (const auto& [format, count] : votes) {
    if (!format.empty() && 2 * count > voters) return format;
  }
  return "csv";
}

// A line may lack any column, so a file of quite other ones would read as one of empty samples.
void check_columns(const Layout& layout, const Names& expected) {
  ColumnIndex index(expected);
  // A struct that is null shows only its own name.
  for (const std::string& name : expected) index.add(name.substr(0, name.find('.')));
  const auto is_expected = [&](const std::string& name) { return index.contains(name); };
  if (expected.empty() || layout.columns.empty()) return;
  if (std::ranges::any_of(layout.columns, is_expected)) return;
  const bool slots = layout.format == "slot";
  fail("expected the {} {}, got {}{}", slots ? "slots" : "columns", listed(expected),
       listed(layout.columns), slots ? "; check --format and --slot-order" : "");
}

}  // namespace

std::unique_ptr<Layout> find_layout(const std::string& name, Lines lines, ReadOptions options,
                                    const Expected& expected) {
  std::string& format = options.format;
  // A schema keeps its first file's options, which say nothing of a file that speaks for itself.
  if (format.empty() || format_by_name(name) == "vw") format = format_by_name(name);
  if (is_json(lines) && !options.header) format = "jsonl";
  if (format.empty() && options.separator.empty()) format = format_of_lines(lines, expected);

  if (format == "libsvm" || format == "libffm") return libsvm_layout(format);
  std::unique_ptr<Layout> layout = format == "jsonl"  ? json_layout(lines, expected)
                                   : format == "vw"   ? vw_layout(lines)
                                   : format == "slot" ? slot_layout(lines, options)
                                                      : delimited_layout(lines, options, expected);
  if (layout->is_open()) check_columns(*layout, expected.columns);
  return layout;
}

}  // namespace cleave::data
