#include "formats/cell.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <memory>

#include "formats/moment.h"

namespace cleave::data {
namespace {

// A float32 stands for its shortest digits, which is what a text file has in its place.
double widened(float value) {
  if (std::abs(value) < 0x1p24F && value == static_cast<float>(static_cast<int>(value))) {
    return value;
  }
  std::array<char, 24> digits{};
  const char* end =
      std::to_chars(digits.begin(), digits.end(), value, std::chars_format::scientific).ptr;
  return parse_number({digits.cbegin(), end}).value_or(value);
}

}  // namespace

std::span<Cell> Arena::allocate(size_t cells) {
  bytes_ += (cells * sizeof(Cell)) + 1;
  auto* first = static_cast<Cell*>(memory_.allocate((cells * sizeof(Cell)) + 1, alignof(Cell)));
  std::uninitialized_default_construct_n(first, cells);
  return {first, cells};
}

std::string_view Arena::keep(std::string_view text) {
  if (text.empty()) return {};
  bytes_ += text.size();
  auto* copy = static_cast<char*>(memory_.allocate(text.size(), 1));
  std::ranges::copy(text, copy);
  return {copy, text.size()};
}

Cell Arena::keep(const Cell& cell) {
  if (cell.kind() == Cell::kText) return Cell::of_text(keep(cell.text()));
  if (cell.kind() == Cell::kBinary) return Cell::of_bytes(keep(cell.text()));
  if (!cell.has_entries()) return cell;
  const std::span<Cell> entries = allocate(cell.entries().size());
  std::ranges::transform(cell.entries(), entries.begin(), [&](auto& each) { return keep(each); });
  return Cell::of_entries(cell.kind(), entries);
}

Cell Arena::list(std::span<const Cell> entries) {
  size_t count = 0;
  for (const Cell& entry : entries) count += entry.has_entries() ? entry.entries().size() : 1;
  const std::span<Cell> flat = allocate(count);
  auto next = flat.begin();
  for (const Cell& entry : entries) {
    next =
        std::ranges::copy(entry.has_entries() ? entry.entries() : std::span(&entry, 1), next).out;
  }
  return Cell::of_entries(Cell::kList, flat);
}

Cell Arena::map(std::span<const Cell> pairs) {
  bool has_weights = true;
  for (size_t i = 1; i < pairs.size(); i += 2) {
    has_weights &= pairs[i].kind() == Cell::kFloat || pairs[i].is_missing() || number_of(pairs[i]);
  }
  if (has_weights && std::ranges::none_of(pairs, &Cell::has_entries)) {
    return Cell::of_entries(Cell::kMap, list(pairs).entries());
  }
  const std::span<Cell> joined = allocate(pairs.size() / 2);
  for (size_t i = 0; i < joined.size(); ++i) {
    joined[i] = Cell::of_text(keep(text_of(pairs[2 * i]) + ':' + text_of(pairs[(2 * i) + 1])));
  }
  return Cell::of_entries(Cell::kList, joined);
}

std::optional<double> number_of(const Cell& cell, char decimal) {
  switch (cell.kind()) {
    case Cell::kInteger:
      return cell.integer();
    case Cell::kUnsigned:
      return static_cast<uint64_t>(cell.integer());
    case Cell::kFloat:
      return widened(static_cast<float>(cell.real()));
    case Cell::kDouble:
      return cell.real();
    case Cell::kText:
      if (const auto number = parse_number(cell.text(), decimal)) return number;
      if (const auto truth = parse_bool(cell.text())) return *truth;
      return parse_duration(cell.text());
    default:
      return std::nullopt;
  }
}

std::string text_of(const Cell& cell) {
  switch (cell.kind()) {
    case Cell::kText:
      return std::string(cell.text());
    case Cell::kBinary: {
      std::string text = "b'";
      for (const unsigned char byte : cell.text()) text += fmt::format("\\x{:02x}", byte);
      return text + "'";
    }
    case Cell::kInteger:
      return fmt::to_string(cell.integer());
    case Cell::kUnsigned:
      return fmt::to_string(static_cast<uint64_t>(cell.integer()));
    case Cell::kFloat:
      return fmt::to_string(static_cast<float>(cell.real()));
    case Cell::kDouble:
      return fmt::to_string(cell.real());
    case Cell::kMoment:
      return to_string(Moment{cell.integer(), cell.nanoseconds()});
    case Cell::kList:
    case Cell::kMap: {
      std::string text;
      for (size_t i = 0; i < cell.entries().size(); ++i) {
        if (i > 0) text += cell.kind() == Cell::kMap && i % 2 == 1 ? ":" : ", ";
        text += text_of(cell.entries()[i]);
      }
      return '[' + text + ']';
    }
    case Cell::kUnknown:
      return "a value of an unknown type";
    default:
      return {};
  }
}

}  // namespace cleave::data
