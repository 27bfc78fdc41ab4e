#include "formats/version_1.h"

#include <algorithm>
#include <cmath>

#include "formats/column_names.h"
#include "framework/base/hash.h"

namespace cleave::data::version_1 {
namespace {

std::string without_float_spelling(std::string_view text) {
  const size_t point = text.find('.');
  const std::optional<double> number = parse_number(text);
  if (!number) return std::string(text);
  if (point != 0 && point < text.size() - 1 && text.find_first_not_of('0', point + 1) == kNone) {
    return std::string(text.substr(0, point));
  }
  const bool whole = std::abs(*number) < 0x1p53 && *number == std::trunc(*number);
  if (whole && text.find_first_of("eE") != kNone) {
    return std::to_string(static_cast<int64_t>(*number));
  }
  return std::string(text);
}

std::string_view without_quotes(std::string_view text) {
  const bool quoted =
      text.size() >= 2 && text.front() == text.back() && (text[0] == '\'' || text[0] == '"');
  return quoted ? text.substr(1, text.size() - 2) : text;
}

}  // namespace

uint64_t column_seed(std::string_view column) { return hash_bytes(uncomposed_key(column)); }

int64_t category_id(const Cell& cell, uint64_t column_seed, char decimal) {
  const auto may_change = [&](char c) { return c == '\r' || c == '.' || c == '+' || c == decimal; };
  if (cell.kind() == Cell::kText && std::ranges::none_of(cell.text(), may_change) &&
      !parse_bool(cell.text())) {
    return hash_bytes(cell.text(), column_seed);  // as below, but with no copies
  }
  std::string text = with_line_feeds(text_of(cell));
  if (decimal != '.' && parse_number(text, decimal)) std::ranges::replace(text, decimal, '.');
  if (std::ranges::any_of(text, [](char c) { return c == '.' || c == '+'; })) {
    text = without_float_spelling(text);
  } else if (const auto truth = parse_bool(text)) {
    text = *truth ? "true" : "false";
  }
  return hash_bytes(text, column_seed);
}

Cell as_list(const Cell& cell, char separator, Arena& arena) {
  Cells entries;
  if (cell.has_entries()) {
    for (const Cell& entry : cell.entries()) {
      if (entry.kind() != Cell::kText || !entry.text().empty()) entries.push_back(entry);
    }
    return arena.list(entries);
  }
  std::string_view text = arena.keep(text_of(cell));
  const bool bracketed = text.starts_with('[') && text.ends_with(']');
  if (bracketed) {
    text = text.substr(1, text.size() - 2);
    separator = text.find(',') == kNone ? separator : ',';
  }
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    const std::string_view entry = trim(text.substr(0, end));
    if (!entry.empty()) entries.push_back(Cell::of_text(bracketed ? without_quotes(entry) : entry));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return arena.list(entries);
}

}  // namespace cleave::data::version_1
