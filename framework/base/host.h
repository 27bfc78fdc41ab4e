#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

// What this process may use of its host. Tests give another `root`.
namespace cleave {

struct ControlGroup {
  std::filesystem::path folder;
  bool is_version_2;
};

// This process's groups for a controller such as "memory", and those above, whose limits count too.
std::vector<ControlGroup> control_groups(const std::filesystem::path& root,
                                         std::string_view controller);

// The number that starts the file, or that follows the word `key`.
std::optional<int64_t> number_in(const std::filesystem::path& path, std::string_view key = {});

// The cores that `process`, by default this one, may run on, within this process's quota of time.
int usable_cores(pid_t process = 0, const std::filesystem::path& root = "/");

}  // namespace cleave
