#include "engine/job/environment.h"

#include <algorithm>
#include <cstdlib>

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

}  // namespace cleave::environment
