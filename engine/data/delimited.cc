#include "engine/data/delimited.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <bit>

namespace cleave::data {
namespace {

constexpr size_t kNone = std::string_view::npos;

constexpr size_t kBlockBytes = 64;

// A bit for each of the first 64 bytes that is `wanted`. Cells' lengths cannot be predicted, so a
// branch for each byte would be slow.
uint64_t places_of(char wanted, std::string_view text) {
  const size_t size = std::min(text.size(), kBlockBytes);
  uint64_t places = 0;
  size_t i = 0;
#ifdef __x86_64__
  for (; i + sizeof(__m128i) <= size; i += sizeof(__m128i)) {
    const __m128i part = _mm_loadu_si128(reinterpret_cast<const __m128i*>(text.data() + i));
    const uint64_t bits = _mm_movemask_epi8(_mm_cmpeq_epi8(part, _mm_set1_epi8(wanted)));
    places |= bits << i;
  }
#endif
  for (; i < size; ++i) places |= static_cast<uint64_t>(text[i] == wanted) << i;
  return places;
}

// The quote that closes a cell whose content starts at `start`.
size_t closing_quote(std::string_view text, size_t start) {
  size_t quote = text.find('"', start);
  while (quote != kNone && quote + 1 < text.size() && text[quote + 1] == '"') {
    quote = text.find('"', quote + 2);
  }
  return quote;
}

std::string_view unescape(std::span<char> content) {
  size_t size = 0;
  for (size_t i = 0; i < content.size(); ++i) {
    content[size++] = content[i];
    if (content[i] == '"') ++i;
  }
  return {content.data(), size};
}

void split_at_two_colons(std::string_view text, Cells& cells) {
  cells.clear();
  for (size_t end = 0; (end = text.find("::")) != kNone; text.remove_prefix(end + 2)) {
    cells.push_back(trim(text.substr(0, end)));
  }
  cells.push_back(trim(text));
}

// An empty row of a table is a sample, with every value missing.
class Table final : public Delimited {
 public:
  Table() : Delimited(',') {}
  [[nodiscard]] bool is_blank(std::string_view /*text*/) const override { return false; }
};

}  // namespace

void Delimited::split_quoted(std::string& text, Cells& cells) const {
  const std::string_view all = text;
  const auto skip_padding = [&](size_t i) {
    while (i < all.size() && pads(all[i])) ++i;
    return i;
  };
  cells.clear();
  for (size_t start = 0; start <= all.size();) {
    start = skip_padding(start);
    if (separator_ == ' ' && start == all.size()) break;
    const bool opens = start < all.size() && all[start] == '"';
    const size_t quote = opens ? closing_quote(all, start + 1) : start;
    if (quote == kNone) reject("the quote in field {} is never closed", cells.size() + 1);
    size_t end = quote;
    while (end < all.size() && !separates(all[end])) ++end;
    // A cell such as "Alfie" (1966) is not a quoted one.
    const bool quoted = opens && skip_padding(quote + 1) >= end;
    cells.push_back(trim(quoted ? unescape(std::span(text).subspan(start + 1, quote - start - 1))
                                : all.substr(start, end - start)));
    // Exports for spreadsheets write ="007" to keep its zeros.
    std::string_view& cell = cells.back();
    if (cell.starts_with("=\"") && cell.find('"', 2) == cell.size() - 1) {
      cell = cell.substr(2, cell.size() - 3);
    }
    start = end + 1;
  }
}

void Delimited::split_any(std::string& text, Cells& cells) {
  if (separator_ == kTwoColons) {
    split_at_two_colons(text, cells);
    return;
  }
  if (text.find('"') != kNone) {
    split_quoted(text, cells);
    return;
  }
  if (separator_ == ' ') {
    split_words(text, cells);
    return;
  }
  const std::string_view all = text;
  const char separator = separator_;
  cells.clear();
  size_t start = 0;
  for (size_t block = 0; block < all.size(); block += kBlockBytes) {
    for (uint64_t found = places_of(separator, all.substr(block)); found != 0; found &= found - 1) {
      const size_t end = block + std::countr_zero(found);
      cells.emplace_back(all.data() + start, end - start);
      start = end + 1;
    }
  }
  cells.push_back(all.substr(start));
  if (all.find(' ') != kNone || (separator != '\t' && all.find('\t') != kNone)) {
    for (std::string_view& cell : cells) cell = trim(cell);
  }
}

void Delimited::split(std::string& text, Cells& cells) {
  split_any(text, cells);
  if (cells.size() < columns.size()) {
    reject("expected {} fields, got {}: the line ends before column {} ({})", width, cells.size(),
           cells.size() + 1, columns[cells.size()]);
  }
  const auto spare = std::span(cells).subspan(columns.size());
  if (cells.size() > width || !std::ranges::all_of(spare, &std::string_view::empty)) {
    reject("expected {} fields, got {}: field {} belongs to no column{}", columns.size(),
           cells.size(), columns.size() + 1,
           cells.size() == width ? "; name all columns with --columns" : "");
  }
}

bool Delimited::ends_in_quotes(std::string_view line, bool inside) const {
  if (line.find('"') == kNone || separator_ == kTwoColons) return inside;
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

bool Delimited::is_blank(std::string_view text) const {
  return std::ranges::all_of(text, [&](char c) { return separates(c) || pads(c) || c == '"'; });
}

std::unique_ptr<Layout> table_layout(Names columns) {
  auto layout = std::make_unique<Table>();
  layout->format = "parquet";
  layout->width = columns.size();
  layout->columns = std::move(columns);
  return layout;
}

}  // namespace cleave::data
