// The formats whose lines are entries with colons: libsvm, libffm and Paddle's slots.

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "engine/data/layout.h"

namespace cleave::data {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr size_t kMostSlots = 10'000;

std::string_view without_comment(std::string_view text) { return text.substr(0, text.find('#')); }

// label [qid:n] index:value ..., or label field:index:value ...
class Libsvm final : public Layout {
 public:
  explicit Libsvm(const std::string& name) : colons_(name == "libffm" ? 2 : 1) {
    format = name;
    const std::string features(kFeaturesColumn);
    columns = {"label", features, features + std::string(kWeightsSuffix), "qid"};
  }

  void split(std::string& text, Cells& cells) override {
    split_words(without_comment(text), words_);
    keys_.clear();
    values_.clear();
    std::string_view label;
    std::string_view query;
    for (size_t i = 0; i < words_.size(); ++i) {
      const std::string_view word = words_[i];
      const size_t colon = word.rfind(':');
      if (i == 0 && colon == kNone) {
        label = word;
      } else if (word.starts_with("qid:")) {
        query = word.substr(colon + 1);
      } else if (is_entry(word)) {
        (keys_ += kEntryMark) += word.substr(0, colon);
        (values_ += kEntryMark) += word.substr(colon + 1);
      } else {
        reject("field {}: expected {}index:value, with an index of at most 64 bits, got {}", i + 1,
               colons_ == 2 ? "field:" : "", shown(word));
      }
    }
    cells = {label, keys_, values_, query};
  }

  [[nodiscard]] bool is_blank(std::string_view text) const override {
    return trim(without_comment(text)).empty();
  }

 private:
  [[nodiscard]] bool is_entry(std::string_view word) const {
    for (int i = 0; i < colons_; ++i) {
      const size_t colon = word.find(':');
      if (colon == kNone || !parse_id(word.substr(0, colon))) return false;
      word.remove_prefix(colon + 1);
    }
    return parse_number(word).has_value();
  }

  int colons_;
  Cells words_;
  std::string keys_;
  std::string values_;
};

// Each slot is a column. One that a line repeats is a list, and one that it lacks is empty.
class Slots final : public Layout {
 public:
  explicit Slots(bool value_first) : value_first_(value_first) { format = "slot"; }

  void split(std::string& text, Cells& cells) override {
    split_words(text, words_);
    for (std::string& values : values_) values.clear();
    for (size_t i = 0; i < words_.size(); ++i) {
      const std::string_view word = words_[i];
      const size_t colon = value_first_ ? word.rfind(':') : word.find(':');
      if (colon == kNone || colon == 0 || colon + 1 == word.size()) {
        reject("field {}: expected {}, got {}", i + 1, value_first_ ? "value:slot" : "slot:value",
               shown(word));
      }
      const std::string_view left = word.substr(0, colon);
      const std::string_view right = word.substr(colon + 1);
      const int place = place_of(value_first_ ? right : left);
      (values_[place] += kEntryMark) += value_first_ ? left : right;
    }
    cells.assign(values_.begin(), values_.end());
    for (std::string_view& cell : cells) {
      if (cell.rfind(kEntryMark) == 0) cell.remove_prefix(1);
    }
  }

  std::optional<int> find(std::string_view name) override { return place_of(name); }

 private:
  int place_of(std::string_view slot) {
    if (const auto known = places_.find(slot); known != places_.end()) return known->second;
    if (places_.size() == kMostSlots) {
      fail("there are more than {} slots; check --slot-order", kMostSlots);
    }
    const auto [found, added] = places_by_key_.emplace(column_key(slot), columns.size());
    if (added) {
      columns.emplace_back(slot);
      values_.emplace_back();
    }
    return places_[std::string(slot)] = found->second;
  }

  bool value_first_;
  std::map<std::string, int, std::less<>> places_;
  std::map<std::string, int> places_by_key_;
  Names values_;
  Cells words_;
};

// Slots are words or small numbers, and there are few of them.
bool has_value_first(Lines lines) {
  constexpr uint64_t kBeyondAnySlot = 1'000'000;
  std::array<std::set<std::string_view>, 2> sides;
  Cells words;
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
           static_cast<uint64_t>(parse_id(text).value_or(-1)) < kBeyondAnySlot;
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

// A line may lack any slot, so a file of quite other slots would read as one of empty samples.
void check_slots(Lines lines, bool value_first, const Names& expected) {
  Slots slots(value_first);
  Cells cells;
  for (Record line : lines) {
    try {
      slots.split(line.text, cells);
    } catch (const BadLine&) {
      continue;  // it is reported when it is read
    }
  }
  std::set<std::string> keys;
  for (const std::string& name : expected) keys.insert(column_key(name));
  const auto is_expected = [&](const std::string& slot) { return keys.contains(column_key(slot)); };
  if (slots.columns.empty() || std::ranges::any_of(slots.columns, is_expected)) return;
  fail("expected the slots {}, got {}; check --format and --slot-order", listed(expected),
       listed(slots.columns));
}

}  // namespace

std::string entry_format_of(Lines lines, const Expected& expected) {
  // With no label, a line of libsvm looks like one of slots.
  const bool after_libsvm = expected.columns == Libsvm("libsvm").columns;
  std::map<std::string, size_t> votes;
  size_t voters = 0;
  Cells words;
  for (const Record& line : lines) {
    split_words(without_comment(line.text), words);
    if (words.empty() || (words.size() == 1 && parse_number(words[0]))) continue;
    ++voters;
    const auto is_entry = [](std::string_view word) {
      return word.find(':') != kNone && word.find("::") == kNone &&
             word.find_first_of(",;") == kNone;
    };
    if (!std::all_of(words.begin() + 1, words.end(), is_entry)) continue;
    const bool two_colons = std::ranges::count(words.back(), ':') == 2;
    if (parse_number(words[0]) || (two_colons && is_entry(words[0]))) {
      ++votes[two_colons ? "libffm" : "libsvm"];
    } else if (is_entry(words[0])) {
      ++votes[after_libsvm ? "libsvm" : "slot"];
    }
  }
  for (const auto& [format, count] : votes) {
    if (2 * count > voters) return format;
  }
  return {};
}

std::unique_ptr<Layout> entry_layout(Lines lines, const ReadOptions& options,
                                     const Expected& expected) {
  if (options.format != "slot") return std::make_unique<Libsvm>(options.format);
  const bool value_first =
      options.slot_order.empty() ? has_value_first(lines) : options.slot_order == "value:slot";
  if (!expected.columns.empty()) check_slots(lines, value_first, expected.columns);
  return std::make_unique<Slots>(value_first);
}

}  // namespace cleave::data
