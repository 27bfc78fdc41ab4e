#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "formats/layout.h"

namespace cleave::data {

// Stands for the separator "::" of ratings files. Those have no quoting.
inline constexpr char kTwoColons = '\0';

// CSV as in RFC 4180, with any separator, and with spaces around cells dropped.
class Delimited final : public Layout {
 public:
  Delimited(char separator, std::optional<bool> quotes)
      : separator_(separator), quotes_(separator == kTwoColons ? false : quotes) {}

  // Like split, for any number of cells.
  void split_any(std::string_view text, Row& row) const;
  void split(std::string_view text, Row& row) const override;
  [[nodiscard]] bool is_blank(std::string_view text) const override;

  // Whether a line that starts outside quotes ends inside them.
  [[nodiscard]] bool opens_quote(std::string_view line) const;
  // How many more lines the record has whose first line does that; nothing if the quote is never
  // closed. `next` gives them in turn. Throws BadLine if the quote may well be a stray one.
  [[nodiscard]] std::optional<size_t> further_lines(
      std::string_view first, const std::function<std::optional<std::string_view>()>& next) const;

  size_t width = 0;  // more than the columns if every line ends with a separator
  bool has_empty_samples = false;

 private:
  [[nodiscard]] bool separates(char c) const {
    if (separator_ == kTwoColons) return c == ':';
    return c == separator_ || (separator_ == ' ' && c == '\t');
  }
  [[nodiscard]] bool pads(char c) const { return c == ' ' || (c == '\t' && separator_ != '\t'); }
  // Tools that write tabs mostly know no quoting, so there a quote may be just a character.
  [[nodiscard]] bool may_be_literal() const { return separator_ == '\t' && !quotes_; }
  [[nodiscard]] bool ends_in_quotes(std::string_view line, bool inside) const;
  [[nodiscard]] bool closes_all_quotes(std::string_view line) const;
  // Spark writes \" for a quote. If only that reading closes them all, the line with "" instead.
  [[nodiscard]] std::optional<std::string> from_backslashes(std::string_view line) const;
  void split_literally(std::string_view text, Cells& cells) const;
  bool split_regular_quotes(std::string_view text, Cells& cells) const;
  void split_any_quotes(std::string_view text, Row& row) const;
  void trim_all(std::string_view text, Cells& cells) const;

  char separator_;
  std::optional<bool> quotes_;
};

}  // namespace cleave::data
