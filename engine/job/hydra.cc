#include "engine/job/hydra.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <vector>

namespace cleave {
namespace {

// None if the file cannot be read.
std::vector<std::string> entries_of(pid_t process, const char* name, char separator) {
  std::ifstream file(fmt::format("/proc/{}/{}", process, name));
  std::vector<std::string> entries;
  for (std::string entry; std::getline(file, entry, separator);) entries.push_back(entry);
  return entries;
}

pid_t parent_of(pid_t process) {
  constexpr std::string_view kLabel = "PPid:";
  for (const std::string& line : entries_of(process, "status", '\n')) {
    if (line.starts_with(kLabel)) return std::stoi(line.substr(kLabel.size()));
  }
  return 0;
}

bool is_part_of_rank(pid_t process) {
  return std::ranges::any_of(entries_of(process, "environ", '\0'), [](const std::string& entry) {
    return entry.starts_with("MPI_LOCALRANKID=");
  });
}

}  // namespace

// Hydra would also tell through PMI_FD, but only one library of a process can speak there, and
// that may have to be MPI.
HydraProxy find_hydra_proxy() {
  HydraProxy proxy{.process = getppid()};
  while (is_part_of_rank(proxy.process)) proxy.process = parent_of(proxy.process);
  const std::vector<std::string> words = entries_of(proxy.process, "cmdline", '\0');
  const auto option = std::ranges::find(words, "--control-port");
  if (words.end() - option > 1) proxy.control = option[1];
  return proxy;
}

}  // namespace cleave
