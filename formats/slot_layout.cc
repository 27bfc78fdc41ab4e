// Paddle's lines of slot:value, or of value:slot.

#include <algorithm>
#include <array>
#include <set>

#include "formats/category.h"
#include "formats/open_layout.h"

namespace cleave::data {
namespace {

// Each slot is a column, and one that a line repeats is a list.
class Slots final : public OpenLayout {
 public:
  explicit Slots(bool value_first) : value_first_(value_first) { format = "slot"; }

  void split(std::string_view text, Row& row) const override {
    thread_local Words words;
    thread_local Gathering values;
    split_words(text, words);
    row.clear();
    row.cells.resize(columns.size());
    values.clear();
    int place = -1;
    for (size_t i = 0; i < words.size(); ++i) {
      const std::string_view word = words[i];
      const size_t colon = value_first_ ? word.rfind(':') : word.find(':');
      if (colon == kNone || colon == 0 || colon + 1 == word.size()) {
        reject("field {}: expected {}, got {}", i + 1, value_first_ ? "value:slot" : "slot:value",
               shown(word));
      }
      const std::string_view left = word.substr(0, colon);
      const std::string_view right = word.substr(colon + 1);
      place = place_of(value_first_ ? right : left, place, row);
      values.add(place, Cell::of_text(value_first_ ? left : right));
    }
    values.finish(row, [](std::span<const Cell> entries) {
      return entries.size() == 1 ? entries[0] : Cell::of_entries(Cell::kList, entries);
    });
  }

 private:
  bool value_first_;
};

// Slots are words or small numbers, and there are few of them.
bool has_value_first(Lines lines) {
  constexpr uint64_t kBeyondAnySlot = 1'000'000;
  std::array<std::set<std::string_view>, 2> sides;
  Words words;
  for (const Record& line : lines) {
    split_words(line.text, words);
    for (const std::string_view word : words) {
      const size_t colon = word.find(':');
      if (colon == kNone) continue;
      sides[0].insert(word.substr(0, colon));
      sides[1].insert(word.substr(colon + 1));
    }
  }
  const auto could_be_slot = [](std::string_view text) {
    return !parse_number(text) ||
           static_cast<uint64_t>(integer_of(Cell::of_text(text)).value_or(-1)) < kBeyondAnySlot;
  };
  const auto is_number = [](std::string_view text) { return parse_number(text).has_value(); };
  if (!std::ranges::all_of(sides[1], could_be_slot)) return false;
  if (!std::ranges::all_of(sides[0], is_number)) return false;
  if (!std::ranges::all_of(sides[0], could_be_slot)) return true;
  if (sides[0].size() > sides[1].size()) {
    fail("the entries could be slot:value or value:slot; say which with --slot-order");
  }
  return false;
}

}  // namespace

std::unique_ptr<Layout> slot_layout(Lines lines, const ReadOptions& options) {
  auto layout = std::make_unique<Slots>(
      options.slot_order.empty() ? has_value_first(lines) : options.slot_order == "value:slot");
  layout->learn_from(lines);
  return layout;
}

}  // namespace cleave::data
