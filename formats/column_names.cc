#include "formats/column_names.h"

#include <algorithm>
#include <span>

#include "formats/text.h"

namespace cleave::data {
namespace {

std::string bare_key(std::string_view name) { return column_key(name_and_type(name).first); }

}  // namespace

std::string column_key(std::string_view name) { return uncomposed_key(composed(name)); }

std::string uncomposed_key(std::string_view name) {
  std::string key = lower_case(name);
  constexpr std::string_view kNoBreakSpace = "\u00A0";
  for (size_t at = 0; (at = key.find(kNoBreakSpace, at)) != kNone;) {
    key.erase(at, kNoBreakSpace.size());
  }
  std::erase_if(key, [](char c) { return c == ' ' || c == '\t' || c == '_' || c == '-'; });
  return key;
}

std::pair<std::string_view, std::string_view> name_and_type(std::string_view header) {
  for (const std::string_view type : {":token", ":token_seq", ":float", ":float_seq"}) {
    if (header.size() > type.size() && header.ends_with(type)) {
      return {header.substr(0, header.size() - type.size()), type.substr(1)};
    }
  }
  return {header, {}};
}

ColumnIndex::ColumnIndex(const Names& columns) {
  for (const std::string& name : columns) add(name);
}

void ColumnIndex::add(std::string_view name) { places_.emplace(bare_key(name), places_.size()); }

bool ColumnIndex::contains(std::string_view name) const { return places_.contains(bare_key(name)); }

std::optional<int> ColumnIndex::find(std::string_view name) const {
  const auto [first, end] = places_.equal_range(bare_key(name));
  if (first == end) return std::nullopt;
  if (const auto second = std::next(first); second != end) {
    const auto [low, high] = std::minmax(first->second, second->second);
    fail("columns {} and {} are both named {}; name the columns with --columns", low + 1, high + 1,
         shown(name));
  }
  return first->second;
}

std::optional<int> ColumnIndex::find_name_or_place(std::string_view name, int own) const {
  if (name.starts_with('-') && parse_integer(name)) return std::nullopt;
  if (const auto found = find(name)) return found;
  const int64_t place = name == "last" ? own : parse_integer(name).value_or(0);
  if (place < 1 || place > own) return std::nullopt;
  return static_cast<int>(place) - 1;
}

const Names& criteo_columns() {
  static const Names columns = [] {
    Names names{"label"};
    for (int i = 1; i <= kCriteoCounts; ++i) names.push_back(fmt::format("I{}", i));
    for (int i = 1; i <= kCriteoCategories; ++i) names.push_back(fmt::format("C{}", i));
    return names;
  }();
  return columns;
}

bool has_criteo_features(const Names& columns) {
  if (columns.size() > criteo_columns().size() + 1) return false;
  const ColumnIndex index(columns);
  return std::ranges::all_of(std::span(criteo_columns()).subspan(1),
                             [&](const std::string& name) { return index.contains(name); });
}

}  // namespace cleave::data
