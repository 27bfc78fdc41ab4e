#include "formats/delimited.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <bit>

namespace cleave::data {
namespace {

constexpr size_t kBlockBytes = 64;

// A bit for each of the 64 bytes from `start` on that is `wanted`. Cells' lengths cannot be
// predicted, so a branch for each byte would be slow.
[[gnu::always_inline]] inline uint64_t places_of(char wanted, std::string_view text, size_t start) {
  uint64_t places = 0;
#ifdef __x86_64__
  if (text.size() >= kBlockBytes) {
    const size_t first = std::min(start, text.size() - kBlockBytes);
    for (size_t i = 0; i < kBlockBytes; i += sizeof(__m128i)) {
      const __m128i part = _mm_loadu_si128(reinterpret_cast<const __m128i*>(&text[first + i]));
      const uint64_t bits = _mm_movemask_epi8(_mm_cmpeq_epi8(part, _mm_set1_epi8(wanted)));
      places |= bits << i;
    }
    return places >> (start - first);
  }
#endif
  const std::string_view block = text.substr(start, kBlockBytes);
  for (size_t i = 0; i < block.size(); ++i)
    places |= static_cast<uint64_t>(block[i] == wanted) << i;
  return places;
}

// Follows a line's quotes a block at a time, by their number alone. That is right as long as each
// one that opens stands at the start of a cell, or doubles the one before it.
class QuoteCount {
 public:
  // The separators of the next block that lie outside quotes.
  uint64_t advance(uint64_t separators, uint64_t quotes) {
    uint64_t inside = quotes;
    for (unsigned shift = 1; shift < kBlockBytes; shift *= 2) inside ^= inside << shift;
    inside ^= is_inside_ ? UINT64_MAX : 0;
    const uint64_t within_cells = quotes & inside & ~((separators << 1U) | after_separator_);
    const uint64_t after_quotes = (quotes << 1U) | after_quote_;
    has_doubled_ |= (within_cells & after_quotes) != 0;
    is_right_ &= (within_cells & ~after_quotes) == 0;
    is_inside_ = (inside >> 63U) != 0;
    after_separator_ = separators >> 63U;
    after_quote_ = quotes >> 63U;
    return separators & ~inside;
  }

  [[nodiscard]] bool is_surely_closed() const { return is_right_ && !is_inside_; }
  [[nodiscard]] bool has_doubled() const { return has_doubled_; }

 private:
  uint64_t after_separator_ = 1;
  uint64_t after_quote_ = 0;
  bool is_inside_ = false;
  bool is_right_ = true;
  bool has_doubled_ = false;
};

// `separators_at` gives those of the block that starts at its argument.
template <typename Separators>
void split_at(std::string_view text, Cells& cells, const Separators& separators_at) {
  size_t start = 0;
  size_t count = 0;
  std::span<Cell> room = cells;  // which the line before has left, and mostly fits
  const auto add = [&](size_t end) {
    if (count == room.size()) [[unlikely]] {
      cells.emplace_back();
      room = cells;
    }
    room[count++] = Cell::of_text({text.data() + start, end - start});
    start = end + 1;
  };
  for (size_t block = 0; block < text.size(); block += kBlockBytes) {
    for (uint64_t found = separators_at(block); found != 0; found &= found - 1) {
      add(block + std::countr_zero(found));
    }
  }
  add(text.size());
  cells.resize(count);
}

// The quote that closes a cell whose content starts at `start`.
size_t closing_quote(std::string_view text, size_t start) {
  size_t quote = text.find('"', start);
  while (quote != kNone && quote + 1 < text.size() && text[quote + 1] == '"') {
    quote = text.find('"', quote + 2);
  }
  return quote;
}

std::string_view without_doubled_quotes(std::string_view content, Arena& arena) {
  if (content.find('"') == kNone) return content;
  std::string single;
  for (size_t i = 0; i < content.size(); i += content[i] == '"' ? 2 : 1) single += content[i];
  return arena.keep(single);
}

}  // namespace

void Delimited::trim_all(std::string_view text, Cells& cells) const {
  if (text.find(' ') == kNone && (separator_ == '\t' || text.find('\t') == kNone)) return;
  for (Cell& cell : cells) cell = Cell::of_text(trim(cell.text()));
}

void Delimited::split_literally(std::string_view text, Cells& cells) const {
  if (separator_ == kTwoColons) {
    cells.clear();
    for (size_t end = 0; (end = text.find("::")) != kNone; text.remove_prefix(end + 2)) {
      cells.push_back(Cell::of_text(trim(text.substr(0, end))));
    }
    cells.push_back(Cell::of_text(trim(text)));
  } else if (separator_ == ' ') {
    thread_local Words words;
    split_words(text, words);
    cells.resize(words.size());
    std::ranges::transform(words, cells.begin(), Cell::of_text);
  } else {
    split_at(text, cells, [&](size_t block) { return places_of(separator_, text, block); });
    trim_all(text, cells);
  }
}

// False unless each quote stands at the start or the end of a cell.
bool Delimited::split_regular_quotes(std::string_view text, Cells& cells) const {
  if (separator_ == ' ') return false;
  QuoteCount quotes;
  split_at(text, cells, [&](size_t block) {
    return quotes.advance(places_of(separator_, text, block), places_of('"', text, block));
  });
  if (!quotes.is_surely_closed() || quotes.has_doubled()) return false;
  for (Cell& cell : cells) {
    const std::string_view whole = cell.text();
    if (!whole.starts_with('"')) continue;
    if (whole.back() != '"') return false;
    cell = Cell::of_text({whole.data() + 1, whole.size() - 2});
  }
  trim_all(text, cells);
  return true;
}

void Delimited::split_any_quotes(std::string_view text, Row& row) const {
  const auto skip_padding = [&](size_t i) {
    while (i < text.size() && pads(text[i])) ++i;
    return i;
  };
  row.cells.clear();
  for (size_t start = 0; start <= text.size();) {
    start = skip_padding(start);
    if (separator_ == ' ' && start == text.size()) break;
    size_t quote = text.substr(start).starts_with('"') ? closing_quote(text, start + 1) : start;
    if (quote == kNone) quote = start;  // it was found to be a stray one
    size_t end = quote;
    while (end < text.size() && !separates(text[end])) ++end;
    // A cell such as "Alfie" (1966) is not a quoted one.
    const bool quoted = quote > start && skip_padding(quote + 1) >= end;
    std::string_view cell =
        trim(quoted ? without_doubled_quotes(text.substr(start + 1, quote - start - 1), row.arena)
                    : text.substr(start, end - start));
    // Exports for spreadsheets write ="007" to keep its zeros.
    if (cell.starts_with("=\"") && cell.find('"', 2) == cell.size() - 1) {
      cell = cell.substr(2, cell.size() - 3);
    }
    row.cells.push_back(Cell::of_text(cell));
    start = end + 1;
  }
}

void Delimited::split_any(std::string_view text, Row& row) const {
  row.arena.clear();
  if (quotes_ == false || text.find('"') == kNone) {
    split_literally(text, row.cells);
  } else if (!split_regular_quotes(text, row.cells)) {
    const std::optional<std::string> doubled = from_backslashes(text);
    split_any_quotes(doubled ? row.arena.keep(*doubled) : text, row);
  }
}

void Delimited::split(std::string_view text, Row& row) const {
  split_any(text, row);
  Cells& cells = row.cells;
  if (cells.size() == columns.size()) return;
  if (cells.size() < columns.size() && may_be_literal() && text.find('\n') == kNone) {
    split_literally(text, cells);
  }
  if (cells.size() < columns.size()) {
    reject("expected {} fields, got {}: the line ends before column {} ({})", width, cells.size(),
           cells.size() + 1, columns[cells.size()]);
  }
  const auto is_empty = [](const Cell& cell) { return cell.text().empty(); };
  if (cells.size() > width ||
      !std::ranges::all_of(std::span(cells).subspan(columns.size()), is_empty)) {
    reject("expected {} fields, got {}: field {} belongs to no column{}", columns.size(),
           cells.size(), columns.size() + 1,
           cells.size() == width ? "; name all columns with --columns" : "");
  }
}

bool Delimited::ends_in_quotes(std::string_view line, bool inside) const {
  if (line.find('"') == kNone) return inside;
  for (size_t i = 0; i < line.size(); ++i) {
    if (!inside) {
      while (i < line.size() && pads(line[i])) ++i;
      inside = i < line.size() && line[i] == '"';
      i += static_cast<size_t>(inside);
    }
    if (inside) i = closing_quote(line, i);
    if (i == kNone) return true;
    inside = false;
    while (i < line.size() && !separates(line[i])) ++i;
  }
  return false;
}

bool Delimited::closes_all_quotes(std::string_view line) const {
  QuoteCount quotes;
  for (size_t block = 0; block < line.size(); block += kBlockBytes) {
    quotes.advance(places_of(separator_, line, block), places_of('"', line, block));
  }
  return quotes.is_surely_closed();
}

std::optional<std::string> Delimited::from_backslashes(std::string_view line) const {
  if (line.find("\\\"") == kNone || closes_all_quotes(line)) return std::nullopt;
  std::string doubled;
  for (size_t i = 0; i < line.size(); ++i) {
    const bool escapes = line[i] == '\\' && consists_of(line.substr(i + 1, 1), "\"\\");
    if (escapes && line[++i] == '"') doubled += '"';
    doubled += line[i];
  }
  return closes_all_quotes(doubled) ? std::optional(doubled) : std::nullopt;
}

bool Delimited::opens_quote(std::string_view line) const {
  return quotes_ != false && line.find('"') != kNone && !closes_all_quotes(line) &&
         ends_in_quotes(line, false) && !from_backslashes(line);
}

std::optional<size_t> Delimited::further_lines(
    std::string_view first, const std::function<std::optional<std::string_view>()>& next) const {
  // Text in a cell has commas, and so a few of its lines can pass for rows. It hardly has tabs.
  constexpr size_t kLinesThatTell = 8;
  Cells cells;
  const auto count_cells = [&](std::string_view line) {
    split_literally(line, cells);
    return cells.size();
  };
  const size_t own = count_cells(first);
  const bool is_like_a_row = !quotes_ && own > 1 && (width == 0 || own == width);
  size_t lines = 0;
  size_t rows = 0;
  bool is_open = true;
  bool closes_a_cell = true;
  while (is_open) {
    const std::optional<std::string_view> line = next();
    if (!line) break;
    ++lines;
    const size_t quote = closing_quote(*line, 0);
    const bool has_doubled = line->find('"') < quote;  // as only text within quotes has
    rows += static_cast<size_t>(is_like_a_row && !has_doubled &&
                                (trim(*line).empty() || count_cells(*line) == own));
    const size_t after = quote == kNone ? kNone : line->find_first_not_of(' ', quote + 1);
    closes_a_cell &= after == kNone || separator_ == ' ' || separates((*line)[after]);
    is_open = ends_in_quotes(*line, true);
    if (may_be_literal() && lines == kLinesThatTell && 2 * rows > lines) return 0;
  }
  const bool are_rows = 2 * rows > lines;
  if (are_rows && !closes_a_cell) return 0;
  if (is_like_a_row && may_be_literal() && (is_open || (are_rows && width > 0))) return 0;
  if (is_open) return std::nullopt;
  if (width > 0 && lines >= kLinesThatTell && 10 * rows >= 9 * lines) {
    reject(
        "a quote opens here and closes {} lines later, but those lines look like rows. Pass "
        "--no-quotes if quotes are ordinary characters in this file, or else --quotes",
        lines);
  }
  return lines;
}

bool Delimited::is_blank(std::string_view text) const {
  if (!std::ranges::all_of(text, [&](char c) { return separates(c) || pads(c) || c == '"'; })) {
    return false;
  }
  const auto is_separator = [&](char c) { return separates(c); };
  const bool is_row = width == 1 || (separator_ != ' ' && std::ranges::any_of(text, is_separator));
  return !(has_empty_samples && is_row);
}

}  // namespace cleave::data
