#include "formats/read_options.h"

#include <algorithm>

#include "formats/byte_stream.h"
#include "formats/text.h"

namespace cleave::data {
namespace {

void check_choice(std::string_view option, const std::string& value, const Names& choices) {
  if (value.empty() || std::ranges::find(choices, value) != choices.end()) return;
  Names quoted;
  for (const std::string& choice : choices) quoted.push_back(shown(choice));
  fail("{} must be one of {}, got {}", option, listed(quoted), shown(value));
}

void check_character(std::string_view option, const std::string& value) {
  if (value.size() > 1 || value.find_first_of("\"\r\n") != std::string::npos) {
    fail("{} must be one ASCII character, not a quote or a line end; got {}", option, shown(value));
  }
}

}  // namespace

Names format_names() {
  return {"csv", "tsv", "parquet", "arrow", "jsonl", "libsvm", "libffm", "slot", "vw", "criteo"};
}

void check(const ReadOptions& options) {
  check_choice("format", options.format, format_names());
  check_choice("decimal", options.decimal, {".", ","});
  check_choice("slot_order", options.slot_order, {"slot:value", "value:slot"});
  if (options.separator != "::") check_character("separator", options.separator);
  check_character("list_separator", options.list_separator);
  if (!options.encoding.empty()) decoded(nullptr, options.encoding, {});
  if (options.skip_rows < 0) fail("skip_rows must be 0 or more, got {}", options.skip_rows);
}

}  // namespace cleave::data
