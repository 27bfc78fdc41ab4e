#include "engine/job/environment.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>

namespace cleave::environment {

std::string trimmed(std::string_view text) {
  const size_t first = std::min(text.find_first_not_of(" \t\r\n"), text.size());
  return std::string(text.substr(first, text.find_last_not_of(" \t\r\n") + 1 - first));
}

std::string variable(const char* name) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): Cleave never sets one.
  const char* value = std::getenv(name);
  return value == nullptr ? "" : trimmed(value);
}

void tell_launcher(std::string_view what, std::string_view role, int number) {
  const std::string roll = variable("CLEAVE_ROLL");
  if (roll.empty()) return;
  std::ofstream(roll, std::ios::app) << fmt::format("{} {} {}\n", what, role, number);
}

}  // namespace cleave::environment
