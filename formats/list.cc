#include "formats/list.h"

#include <algorithm>

#include "formats/category.h"

namespace cleave::data {
namespace {

bool is_space(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }
bool opens(char c) { return c == '[' || c == '(' || c == '{'; }
bool closes(char c) { return c == ']' || c == ')' || c == '}'; }
bool is_quote(char c) { return c == '\'' || c == '"'; }

std::string_view stripped(std::string_view text) {
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

// The place of the quote that closes the one at `start`.
size_t end_of_quoted(std::string_view text, size_t start) {
  for (size_t i = start + 1; i < text.size(); i += text[i] == '\\' ? 2 : 1) {
    if (text[i] == text[start]) return i;
  }
  return kNone;
}

// A space if it has none of them.
char separator_in(std::string_view text, std::string_view separators) {
  const auto* found =
      std::ranges::find_if(separators, [&](char c) { return text.find(c) != kNone; });
  return found != separators.end() ? *found : separators.find(' ') != kNone ? ' ' : '\0';
}

void split_plain(std::string_view text, char separator, Cells& entries) {
  for (size_t start = 0; start <= text.size();) {
    size_t end = start;
    while (end < text.size() &&
           (separator == ' ' ? !is_space(text[end]) : text[end] != separator)) {
      ++end;
    }
    const bool is_gap = end == start && (separator == ' ' || end == text.size());
    if (!is_gap) entries.push_back(Cell::of_text(stripped(text.substr(start, end - start))));
    start = end + 1;
  }
}

// Reads the entries at any depth within one pair of brackets.
class Brackets {
 public:
  Brackets(std::string_view text, std::string_view separators, Cells& entries, Arena& arena)
      : text_(text.substr(1, text.size() - 2)),
        is_braced_(text[0] == '{'),
        entries_(entries),
        arena_(arena) {
    // Quoted entries end by themselves, and NumPy puts only spaces between them.
    size_t quote = 0;
    while ((quote = text_.find_first_of("'\"", quote)) != kNone && quote > 0 &&
           std::string_view(" \n,([").find(text_[quote - 1]) == kNone) {
      ++quote;
    }
    const std::string_view bare = text_.substr(0, quote);
    separator_ = bare.find(',') != kNone ? ',' : separator_in(bare, separators);
    if (separator_ == '\0') separator_ = ' ';
  }

  // Whether they are keys and values in turn.
  bool read() {
    size_t groups = 0;
    size_t pairs = 0;
    size_t colons = 0;
    size_t group_start = 0;
    while (at_ < text_.size()) {
      const char c = text_[at_];
      if (opens(c)) {
        ++groups;
        group_start = entries_.size();
        has_key_ = c == '(';
      } else if (closes(c)) {
        pairs += static_cast<size_t>(has_key_ && entries_.size() == group_start + 2);
        has_key_ = false;
      } else if (c == ':' && is_braced_) {
        ++colons;
      } else if (!is_space(c) && c != separator_ && c != ',') {
        has_key_ |= is_quote(c) && entries_.size() == group_start;
        read_entry(groups > 0);
        continue;
      }
      ++at_;
    }
    const size_t count = entries_.size();
    return count > 0 && (2 * colons == count || (pairs == groups && 2 * pairs == count));
  }

 private:
  void read_entry(bool is_nested) {
    // NumPy 2 prints its scalars as np.int64(5).
    const size_t call = text_.substr(at_).starts_with("np.") ? text_.find('(', at_) : kNone;
    if (call != kNone) at_ = call + 1;
    const bool is_bytes = text_.substr(at_).starts_with("b'");
    const size_t quote = at_ + static_cast<size_t>(is_bytes);
    const size_t close =
        quote < text_.size() && is_quote(text_[quote]) ? end_of_quoted(text_, quote) : kNone;
    if (close != kNone) {
      std::string_view content = text_.substr(quote + 1, close - quote - 1);
      if (content.find('\\') != kNone) content = arena_.keep(unescaped(content, is_bytes));
      entries_.push_back(is_bytes ? Cell::of_bytes(content) : Cell::of_text(trim(content)));
      at_ = close + 1;
    } else {
      const size_t start = at_;
      while (at_ < text_.size() && !ends_entry(text_[at_], is_nested || call != kNone)) ++at_;
      const std::string_view entry = stripped(text_.substr(start, at_ - start));
      if (entry == "...") reject("the list was cut short with '...' when it was written");
      entries_.push_back(Cell::of_text(entry));
    }
    if (call != kNone && at_ < text_.size()) ++at_;
  }

  [[nodiscard]] bool ends_entry(char c, bool is_nested) const {
    return c == separator_ || c == ',' || (separator_ == ' ' && is_space(c)) ||
           (is_nested && closes(c)) || (is_braced_ && c == ':');
  }

  std::string_view text_;
  bool is_braced_;
  Cells& entries_;
  Arena& arena_;
  char separator_;
  size_t at_ = 0;
  bool has_key_ = false;  // the group began as only a pair does, not a row of a matrix
};

}  // namespace

bool is_bracketed(std::string_view text) {
  if (text.size() < 2 || !opens(text[0]) || text.back() != text[0] + (text[0] == '(' ? 1 : 2)) {
    return false;
  }
  if (text[0] == '[') return true;
  // Words in parentheses, such as (none), are none.
  return text[0] == '{' || text.size() == 2 ||
         (text.find(',') != kNone && text.find(')') == text.size() - 1) || is_quote(text[1]);
}

Cell as_list(const Cell& cell, std::string_view separators, Arena& arena) {
  if (cell.has_entries()) return cell;
  if (cell.is_missing()) return Cell::of_entries(Cell::kList, {});
  if (cell.kind() != Cell::kText) return arena.list(std::span(&cell, 1));
  thread_local Cells entries;
  entries.clear();
  const std::string_view text = stripped(cell.text());
  if (!is_bracketed(text)) {
    split_plain(text, separator_in(text, separators), entries);
  } else if (Brackets(text, separators, entries, arena).read()) {
    return arena.map(entries);
  }
  return arena.list(entries);
}

char decimal_within(const Cell& cell, char decimal) {
  return decimal != '.' && cell.kind() == Cell::kText && cell.text().find('.') != kNone ? '.'
                                                                                        : decimal;
}

Padding::Padding(std::string_view word, char decimal)
    : id_(category_id(Cell::of_text(word), 0)), decimal_(decimal) {}

bool Padding::matches(const Cell& entry) const { return category_id(entry, 0, decimal_) == id_; }

std::span<const Cell> Padding::strip(std::span<const Cell> entries) const {
  const auto pads = [&](const Cell& entry) { return entry.is_missing() || matches(entry); };
  while (!entries.empty() && pads(entries.front())) entries = entries.subspan(1);
  while (!entries.empty() && pads(entries.back())) entries = entries.first(entries.size() - 1);
  return entries;
}

Cell as_map(const Cell& list, char decimal, Arena& arena) {
  if (list.kind() == Cell::kMap) return list;
  const std::span<Cell> pairs = arena.allocate(2 * list.entries().size());
  auto next = pairs.begin();
  for (const Cell& entry : list.entries()) {
    const size_t colon = entry.kind() == Cell::kText ? entry.text().rfind(':') : kNone;
    const std::string_view weight = colon == kNone ? "" : trim(entry.text().substr(colon + 1));
    const bool has_weight = parse_number(weight, decimal).has_value();
    *next++ = has_weight ? Cell::of_text(trim(entry.text().substr(0, colon))) : entry;
    *next++ = has_weight ? Cell::of_text(weight) : Cell();
  }
  return Cell::of_entries(Cell::kMap, pairs);
}

}  // namespace cleave::data
