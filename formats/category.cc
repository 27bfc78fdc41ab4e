#include "formats/category.h"

#include <fmt/format.h>
// Most cells are so short that a call would cost as much as their hash.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "formats/column_names.h"
#include "formats/moment.h"
#include "framework/base/hash.h"

namespace cleave::data {
namespace {

// Whether no rule can change this text, as with most words and hashes. Every rule needs a byte
// beyond ASCII or one before '0', such as a point, a sign or a space, unless it is a short word.
[[gnu::always_inline]] inline bool is_surely_plain(std::string_view text) {
  if (text.empty()) return true;
  constexpr uint64_t kEachByte = 0x0101010101010101;
  uint64_t unusual = 0;
  if (text.size() >= sizeof(uint64_t)) {
    const auto look = [&](size_t at) {
      uint64_t word = 0;
      std::memcpy(&word, &text[at], sizeof(word));
      unusual |= word | (word - (kEachByte * '0'));
    };
    look(text.size() - sizeof(uint64_t));
    for (size_t at = 0; at + sizeof(uint64_t) < text.size(); at += sizeof(uint64_t)) look(at);
  } else {
    for (const unsigned char c : text) unusual |= c | (c - unsigned{'0'});
    if (text.size() <= 5 && !is_digit(text.back()) && (spells_missing(text) || parse_bool(text)))
      return false;
    if (text.size() >= 4 && text[1] == 'e' && is_digit(text[0])) return false;
  }
  return (unusual & (kEachByte * 0x80)) == 0 && text[0] != 'P';
}

// Without an exponent or zeros at the end of its fraction. It works on the digits, which can be
// more than a double holds. Zeros and a plus in front stay, as they do in a code or a phone number.
std::optional<std::string> plain_number(std::string_view text, char decimal) {
  constexpr int64_t kMostPlaces = 400;
  if (!parse_number(text, decimal) || text.find_first_of(kDigits) == kNone) return std::nullopt;
  const std::string_view sign = text.substr(0, text[0] == '-' || text[0] == '+' ? 1 : 0);
  const size_t mark = std::min(text.find_first_of("eE"), text.size());
  std::string digits(text.substr(sign.size(), mark - sign.size()));
  auto point = static_cast<int64_t>(std::min(digits.find(decimal), digits.size()));
  const bool has_point = std::erase(digits, decimal) > 0;
  if (mark < text.size()) {
    const std::string_view power = text.substr(mark + 1);
    const double places = parse_number(power).value_or(kMostPlaces);
    // Hexadecimal, such as 12e34567, has neither a point nor a sign. 1e20 is how Rust writes it.
    const bool is_marked = has_point || !is_digit(power[0]) || !sign.empty();
    const bool is_large = digits.size() == 1 && power.size() <= 3 && places >= 16;
    if (std::abs(places) >= kMostPlaces || !(is_marked || is_large)) return std::nullopt;
    const size_t zeros = std::min(digits.find_first_not_of('0'), digits.size());
    digits.erase(0, zeros);
    point = digits.empty() ? 0 : point + static_cast<int64_t>(places) - static_cast<int64_t>(zeros);
  }
  if (point < 1) digits.insert(0, 1 - std::exchange(point, 1), '0');
  digits.resize(std::max<size_t>(point, digits.find_last_not_of('0') + 1), '0');
  if (point < std::ssize(digits)) digits.insert(point, 1, '.');
  return digits == "0" ? digits : std::string(sign) + digits;
}

std::string spelling_of_text(std::string_view text, char decimal) {
  if (spells_missing(text)) return {};
  if (const auto truth = parse_bool(text)) return *truth ? "true" : "false";
  if (auto number = plain_number(text, decimal)) return *number;
  if (auto number = decimal == '.' ? std::nullopt : plain_number(text, '.')) return *number;
  if (const auto seconds = parse_duration(text)) return spelling_of(Cell::of_double(*seconds));
  const bool may_be_iso =
      text.size() > 8 && is_digit(text[0]) && (text[4] == '-' || text[2] == ':');
  if (const auto moment = may_be_iso ? parse_moment(text) : std::nullopt) return to_string(*moment);
  // This is how pandas writes bytes.
  if (text.size() > 2 && text[0] == 'b' && text[1] == text.back() &&
      (text[1] == '\'' || text[1] == '"')) {
    const std::string bytes = unescaped(text.substr(2, text.size() - 3), true);
    if (!bytes.starts_with(text.substr(0, 2))) return spelling_of(Cell::of_bytes(bytes));
  }
  return with_line_feeds(composed(text));
}

}  // namespace

std::string spelling_of(const Cell& cell, char decimal) {
  switch (cell.kind()) {
    case Cell::kText:
      return spelling_of_text(cell.text(), decimal);
    case Cell::kBinary:
      // A UUID loses its type on the way through most tools.
      return cell.text().size() == kUuidBytes ? uuid_text(cell.text()) : std::string(cell.text());
    case Cell::kFloat:
    case Cell::kDouble:
      return spelling_of_text(text_of(cell), '.');
    default:
      return text_of(cell);
  }
}

uint64_t column_seed(std::string_view column) { return hash_bytes(column_key(column)); }

[[gnu::noinline]] int64_t category_id(const Cell& cell, uint64_t column_seed, char decimal) {
  if (cell.kind() == Cell::kText && is_surely_plain(cell.text())) {
    return hash_bytes(cell.text(), column_seed);
  }
  if (cell.kind() == Cell::kMissing) return hash_bytes({}, column_seed);
  // A column with gaps passes through floats in most tools.
  const bool is_whole = cell.kind() == Cell::kDouble && std::abs(cell.real()) < 0x1p53 &&
                        cell.real() == static_cast<double>(static_cast<int64_t>(cell.real()));
  if (cell.kind() == Cell::kInteger || is_whole) {
    const fmt::format_int digits(is_whole ? static_cast<int64_t>(cell.real()) : cell.integer());
    return hash_bytes({digits.data(), digits.size()}, column_seed);
  }
  return hash_bytes(spelling_of(cell, decimal), column_seed);
}

[[gnu::flatten]] bool category_ids(CellColumn cells, uint64_t column_seed, char decimal,
                                   std::span<int64_t> ids) {
  for (size_t row = 0; row < ids.size(); ++row) {
    const Cell& cell = cells[row];
    if (cell.kind() == Cell::kText && is_surely_plain(cell.text())) {
      ids[row] = XXH3_64bits_withSeed(cell.text().data(), cell.text().size(), column_seed);
    } else if (cell.kind() < Cell::kList) {
      ids[row] = category_id(cell, column_seed, decimal);
    } else {
      return false;
    }
  }
  return true;
}

std::optional<int64_t> integer_of(const Cell& cell, char decimal) {
  if (cell.kind() == Cell::kInteger || cell.kind() == Cell::kUnsigned) return cell.integer();
  if (cell.kind() == Cell::kText) {
    if (const auto integer = parse_integer(cell.text())) return integer;
  }
  return parse_integer(spelling_of(cell, decimal));
}

std::string class_key(const Cell& cell, char decimal) {
  const std::string text = text_of(cell);
  const auto word = std::string_view(text).substr(0, text.size() - (text.ends_with('.') ? 1 : 0));
  if (const auto number = parse_number(word, decimal)) return fmt::to_string(*number + 0.0);
  return lower_case(composed(word));
}

}  // namespace cleave::data
