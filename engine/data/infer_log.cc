// Finds the user, the item and the time among the columns of a log.

#include <algorithm>
#include <set>

#include "engine/data/histories.h"
#include "engine/data/inference.h"

namespace cleave::data {
namespace {

constexpr int64_t kLinesThatShowALayout = 1000;
constexpr int64_t kLogRows = 10'000;

const Names kTimeNames{"timestamp",      "ts",        "datetime", "eventtime",
                       "unixreviewtime", "createdat", "time",     "date"};

// Each line as one cell.
ReadOptions as_whole_lines(ReadOptions read, const std::string& column) {
  read.format = "csv";
  read.separator = "\x1f";
  read.header = read.quotes = false;
  read.columns = {column};
  return read;
}

// The first lines, if they have no separator but spaces, and the user has not told their layout.
Names plain_lines(const Sources& sources, const ReadOptions& read) {
  if (std::ranges::any_of(sources, &Source::is_table) || !read.format.empty() ||
      !read.separator.empty() || !read.columns.empty() || read.header) {
    return {};
  }
  const Sample sample =
      take_sample(sources, as_whole_lines(read, "1"), {}, kLinesThatShowALayout, false);
  Names lines;
  for (int64_t row = 0; row < sample.rows(); ++row) {
    lines.push_back(text_of(sample.columns.at(0).cells[row]));
    if (lines.back().find_first_of(",;|\t:{\"\1") != kNone) return {};
  }
  return lines;
}

Column category(std::string name, ColumnRole role, std::string hashed_as) {
  return {.name = std::move(name), .role = role, .hashed_as = std::move(hashed_as)};
}

std::optional<Log> infer_plain_log(const Sources& sources, const LogColumns& named,
                                   const ReadOptions& read, bool is_lenient) {
  if (!is_lenient && !(named.user + named.item + named.time).empty()) return std::nullopt;
  const Names lines = plain_lines(sources, read);
  std::set<size_t> lengths;
  for (const std::string& line : lines) {
    Words words;
    split_words(line, words);
    lengths.insert(words.size());
  }
  Schema schema{.read = as_whole_lines(read, "1"), .fields = {"1"}};
  if (lengths.size() > 1 && (!is_lenient || named.user == named.item)) {
    schema.columns = {category("1", ColumnRole::kList, "item")};
    return Log{schema, {"1", "1"}};
  }
  if (!is_lenient || lengths != std::set<size_t>{1}) return std::nullopt;
  // A lone word could not be told from a header in any other way.
  const std::string first = column_key(lines[0]);
  schema.read.header = std::ranges::count(kUserNames, first) > 0 ||
                       (first == column_key(named.user) && !parse_integer(first));
  schema.columns = {category("1", ColumnRole::kCategorical, "user")};
  return Log{schema, {"1"}};
}

// The column's own name, or none.
std::string find_column(const Inference& inference, const std::string& named, const Names& usual,
                        bool is_lenient) {
  const Sample& sample = inference.sample();
  if (!named.empty() && (!is_lenient || sample.index.contains(named))) {
    return sample.columns[inference.place_of(named)].name;
  }
  for (const std::string& name : usual) {
    if (const auto place = sample.index.find(name)) return sample.columns[*place].name;
  }
  return {};
}

// Of a column of users: that they have a line for each event, and not one for all.
bool has_repeats(const SampleColumn& column) {
  std::set<std::string> seen;
  return std::ranges::any_of(column.cells,
                             [&](const Cell& cell) { return !seen.insert(text_of(cell)).second; });
}

}  // namespace

Log infer_log(const Sources& sources, LogColumns named, ReadOptions read, bool is_lenient) {
  if (std::optional<Log> plain = infer_plain_log(sources, named, read, is_lenient)) return *plain;
  Expected expected;  // which tells a header from an event
  for (const auto& [name, usual] :
       {std::pair(named.user, kUserNames), {named.item, kItemNames}, {named.time, kTimeNames}}) {
    if (!name.empty()) expected.names.push_back(name);
    if (name.empty() || is_lenient)
      expected.names.insert(expected.names.end(), usual.begin(), usual.end());
  }
  Inference inference(sources, {}, std::move(read), expected, kLogRows, false);
  const Sample& sample = inference.sample();
  if (sample.rows() == 0) fail("there are no samples in {}", sources[0].name);
  Log log{inference.empty_schema(),
          {find_column(inference, named.user, kUserNames, is_lenient),
           find_column(inference, named.item, kItemNames, is_lenient),
           find_column(inference, named.time, kTimeNames, is_lenient)}};
  auto& [user, item, time, told] = log.columns;
  if (!item.empty() && named.time.empty() && column_key(time) == "time" &&
      sample.index.contains("date")) {
    fail(
        "{} has a date and a time. Name the one that orders the events with --time, after "
        "joining them into one column if the time is that of the day",
        sources[0].name);
  }
  if (is_lenient && user.empty() && item.empty() && sample.columns.size() == 1) {
    user = sample.columns[0].name;
  }
  for (int place = 0; time.empty() && place < std::ssize(sample.columns); ++place) {
    const std::string& name = sample.columns[place].name;
    const Profile& profile = inference.profile(place);
    if (name != user && name != item && 2 * profile.dates > profile.cells) time = name;
  }
  if (item.empty()) time.clear();
  for (const std::string& name : {user, time}) {
    if (!name.empty() && (name == item || user == time))
      fail("column {} is given two roles", shown(name));
  }

  inference.follow({.shared = item.empty() ? std::vector<Names>() : std::vector<Names>{{item}}});
  bool has_lists = false;
  for (int place = 0; place < std::ssize(sample.columns); ++place) {
    Column& column = log.schema.columns.emplace_back(Column{.name = sample.columns[place].name});
    if (column.name == user) column = category(user, ColumnRole::kCategorical, "user");
    if (column.name == time) column = inference.uses(place, "none").as_order();
    if (column.name != item) continue;
    column = inference.uses(place, "none").inferred().at(0);
    if (named.has_lists) {
      column = inference.uses(place, "none")
                   .given(*named.has_lists ? ColumnRole::kList : ColumnRole::kCategorical)
                   .at(0);
    } else if (column.role == ColumnRole::kList && !is_lenient && !user.empty() &&
               inference.profile(place).lists == 0 &&
               has_repeats(sample.columns[inference.place_of(user)])) {
      fail(
          "a cell of column {} can be one item's name or a list of items: say which with "
          "--categorical or --lists (in Python, lists=False or True)",
          shown(item));
    }
    column.hashed_as = "item";
    has_lists = column.role == ColumnRole::kList;
  }
  const bool lacks_user = user.empty() && !has_lists;
  if (lacks_user || (item.empty() && !is_lenient)) {
    fail("say which column of {} is the {} with --{}. Its columns are {}", sources[0].name,
         lacks_user ? "user" : "item", lacks_user ? "user" : "item", listed(sample.names()));
  }
  return log;
}

}  // namespace cleave::data
