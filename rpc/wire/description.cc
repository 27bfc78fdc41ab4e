#include "rpc/wire/description.h"

#include <fmt/format.h>

#include "framework/ir/text.h"

namespace cleave {
namespace {

std::string_view take_line(std::string_view& text) {
  std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
  return line;
}

}  // namespace

std::string join_some(Names items, std::string_view separator) {
  constexpr size_t kMostListed = 8;
  if (items.size() > kMostListed) {
    const size_t more = items.size() - kMostListed;
    items.resize(kMostListed);
    items.push_back(fmt::format("and {} more", more));
  }
  return fmt::format("{}", fmt::join(items, separator));
}

std::string describe_plan(const Attrs& attrs) {
  std::string text;
  for (const char* wanted : {"mode", "trainers", "pservers", "placement", "min_block_size",
                             "max_lead", "bfloat16_wire", "seed"}) {
    std::string value = "none";
    for (const auto& [name, attr] : attrs) {
      if (name == wanted) value = to_text(attr);
    }
    text += fmt::format("{} = {}\n", wanted, value);
  }
  return text;
}

std::string first_difference(std::string_view own, std::string_view of_job) {
  while (!own.empty() && !of_job.empty()) {
    const std::string_view mine = take_line(own);
    const std::string_view theirs = take_line(of_job);
    if (mine != theirs)
      return fmt::format("it has `{:.300}` where the job has `{:.300}`", mine, theirs);
  }
  return "it was made from another program";
}

}  // namespace cleave
