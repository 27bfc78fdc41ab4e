// Vowpal Wabbit's lines: [label [importance [base]]] [tag]|namespace[:scale] feature[:value]
// ...|...

#include "formats/open_layout.h"

namespace cleave::data {
namespace {

// Each namespace is a map from its features to their values.
class Vw final : public OpenLayout {
 public:
  Vw() {
    format = "vw";
    add_columns({"label", std::string(kImportanceColumn), std::string(kTagColumn)});
  }

  void split(std::string_view text, Row& row) const override {
    thread_local Words words;
    thread_local Gathering features;
    size_t bar = text.find('|');
    if (bar == kNone) reject("expected a '|' before the features");
    row.clear();
    row.cells.resize(columns.size());
    split_head(text.substr(0, bar), words, row);

    features.clear();
    int place = kHeadColumns - 1;
    while (bar != kNone) {
      text.remove_prefix(bar + 1);
      bar = text.find('|');
      split_words(text.substr(0, bar), words);
      const bool is_named = !words.empty() && words[0].data() == text.data();
      auto [name, scale] = is_named ? name_and_value(words[0]) : Feature{};
      // Names are compared in lower case, but one-letter namespaces are often told apart by it.
      const bool is_capital = name.size() == 1 && name[0] >= 'A' && name[0] <= 'Z';
      if (!is_capital) place = place_of(name.empty() ? kFeaturesColumn : name, place, row);
      if (is_capital || (place >= 0 && place < kHeadColumns))
        place = place_of('|' + std::string(name), -1, row);
      for (const std::string_view word : std::span(words).subspan(is_named ? 1 : 0)) {
        const auto [feature, value] = name_and_value(word);
        features.add(place, Cell::of_text(feature));
        features.add(place, Cell::of_double(scale * value));
      }
    }
    features.finish(row, [](auto pairs) { return Cell::of_entries(Cell::kMap, pairs); });
  }

 private:
  static constexpr int kHeadColumns = 3;

  struct Feature {
    std::string_view name;
    double value = 1;
  };

  static Feature name_and_value(std::string_view word) {
    const size_t colon = word.find(':');
    if (colon == kNone) return {word};
    const std::optional<double> value = parse_number(word.substr(colon + 1));
    if (!value) reject("expected a number after the colon in {}", shown(word));
    return {word.substr(0, colon), *value};
  }

  static void split_head(std::string_view head, Words& words, Row& row) {
    split_words(head, words);
    // A tag touches the bar, or starts with an apostrophe.
    if (!words.empty() && (words.back()[0] == '\'' || head.ends_with(words.back()))) {
      if (words.size() > 1 || !parse_number(words[0])) {
        row.cells[2] = Cell::of_text(words.back().substr(words.back()[0] == '\'' ? 1 : 0));
        words.pop_back();
      }
    }
    if (words.size() > 3 || (words.size() == 3 && parse_number(words[2]) != 0)) {
      reject("expected at most a label, an importance and a tag before the '|', got {}",
             shown(head));
    }
    if (!words.empty()) row.cells[0] = Cell::of_text(words[0]);
    row.cells[1] = words.size() > 1 ? Cell::of_text(words[1]) : Cell::of_integer(1);
  }
};

}  // namespace

std::unique_ptr<Layout> vw_layout(Lines lines) {
  auto layout = std::make_unique<Vw>();
  layout->learn_from(lines);
  return layout;
}

}  // namespace cleave::data
