#include "transpiler/optimize/pattern.h"

#include <algorithm>

namespace cleave {
namespace {

bool skip(std::string_view& text, std::string_view start) {
  if (!text.starts_with(start)) return false;
  text.remove_prefix(start.size());
  return true;
}

}  // namespace

bool Match::operator()(const std::string& value, std::string_view pattern) {
  Match trial = *this;
  if (!trial.consume(value, pattern)) return false;
  bound_.merge(trial.bound_);  // callers hold references to the earlier names
  return true;
}

bool Match::consume(const std::string& value, std::string_view& pattern) {
  const std::string_view word = pattern.substr(0, pattern.find_first_of(":(,)"));
  pattern.remove_prefix(word.size());
  if (!skip(pattern, "(")) {
    return bound_.try_emplace(std::string(word), value).first->second == value &&
           (!skip(pattern, ":") || consume(value, pattern));
  }
  const std::vector<const Op*>& writers = writers_->of(value).ops;
  if (writers.empty() || writers[0]->type != word) return false;
  const Names& inputs = writers[0]->inputs;
  return std::ranges::all_of(inputs,
                             [&](const std::string& input) {
                               return (&input == inputs.data() || skip(pattern, ", ")) &&
                                      consume(input, pattern);
                             }) &&
         skip(pattern, ")");
}

}  // namespace cleave
