// label [qid:n] index:value ..., or in libffm, label field:index:value ...

#include "formats/category.h"
#include "formats/column_names.h"
#include "formats/layout.h"

namespace cleave::data {
namespace {

std::string_view without_comment(std::string_view text) { return text.substr(0, text.find('#')); }

class Libsvm final : public Layout {
 public:
  explicit Libsvm(const std::string& name) : colons_(name == "libffm" ? 2 : 1) {
    format = name;
    const std::string features(kFeaturesColumn);
    columns = {"label", features, features + std::string(kWeightsSuffix), "qid"};
  }

  void split(std::string_view text, Row& row) const override {
    thread_local Words words;
    split_words(without_comment(text), words);
    row.clear();
    const std::span<Cell> keys = row.arena.allocate(words.size());
    const std::span<Cell> values = row.arena.allocate(words.size());
    size_t count = 0;
    Cell label;
    Cell query;
    for (size_t i = 0; i < words.size(); ++i) {
      const std::string_view word = words[i];
      const size_t colon = word.rfind(':');
      if (i == 0 && colon == kNone) {
        label = Cell::of_text(word);
      } else if (word.starts_with("qid:")) {
        query = Cell::of_text(word.substr(colon + 1));
      } else if (const std::optional<double> value = value_of(word)) {
        keys[count] = Cell::of_text(word.substr(0, colon));
        values[count++] = Cell::of_double(*value);
      } else {
        reject("field {}: expected {}index:value, with an index of at most 64 bits, got {}", i + 1,
               colons_ == 2 ? "field:" : "", shown(word));
      }
    }
    row.cells = {label, Cell::of_entries(Cell::kList, keys.first(count)),
                 Cell::of_entries(Cell::kList, values.first(count)), query};
  }

  [[nodiscard]] bool is_blank(std::string_view text) const override {
    return trim(without_comment(text)).empty();
  }

 private:
  [[nodiscard]] std::optional<double> value_of(std::string_view entry) const {
    for (int i = 0; i < colons_; ++i) {
      const size_t colon = entry.find(':');
      if (colon == kNone || !integer_of(Cell::of_text(entry.substr(0, colon)))) return std::nullopt;
      entry.remove_prefix(colon + 1);
    }
    return parse_number(entry);
  }

  int colons_;
};

}  // namespace

std::unique_ptr<Layout> libsvm_layout(const std::string& format) {
  return std::make_unique<Libsvm>(format);
}

}  // namespace cleave::data
