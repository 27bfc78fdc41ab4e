#pragma once

#include <string>
#include <string_view>

#include "engine/data/layout.h"

namespace cleave::data {

// Stands for the separator "::" of ratings files. Those have no quoting.
inline constexpr char kTwoColons = '\0';

// CSV as in RFC 4180, with any separator, and with spaces around cells dropped.
class Delimited : public Layout {
 public:
  explicit Delimited(char separator) : separator_(separator) {}

  // Like split, for any number of cells.
  void split_any(std::string& text, Cells& cells);

  void split(std::string& text, Cells& cells) override;
  [[nodiscard]] bool ends_in_quotes(std::string_view line, bool inside) const override;
  [[nodiscard]] bool is_blank(std::string_view text) const override;

  size_t width = 0;  // more than the columns if every line ends with a separator

 private:
  [[nodiscard]] bool separates(char c) const {
    if (separator_ == kTwoColons) return c == ':';
    return c == separator_ || (separator_ == ' ' && c == '\t');
  }
  [[nodiscard]] bool pads(char c) const { return c == ' ' || (c == '\t' && separator_ != '\t'); }
  void split_quoted(std::string& text, Cells& cells) const;

  char separator_;
};

}  // namespace cleave::data
