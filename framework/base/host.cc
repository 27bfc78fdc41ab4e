#include "framework/base/host.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <thread>

namespace cleave {

std::vector<ControlGroup> control_groups(const std::filesystem::path& root,
                                         std::string_view controller) {
  std::vector<ControlGroup> groups;
  std::ifstream lines(root / "proc/self/cgroup");
  // A line is "4:cpu,cpuacct:/path", or "0::/path" in version 2.
  for (std::string number, names, path; std::getline(lines, number, ':') &&
                                        std::getline(lines, names, ':') &&
                                        std::getline(lines, path);) {
    if (!names.empty() &&
        fmt::format(",{},", names).find(fmt::format(",{},", controller)) == std::string::npos) {
      continue;
    }
    // In a container, the top is its own group.
    std::filesystem::path folder = root / "sys/fs/cgroup" / names;
    groups.push_back({folder, names.empty()});
    for (const std::filesystem::path& part : std::filesystem::path(path).relative_path()) {
      groups.push_back({folder /= part, names.empty()});
    }
  }
  return groups;
}

std::optional<int64_t> number_in(const std::filesystem::path& path, std::string_view key) {
  std::ifstream in(path);
  for (std::string word; word != key && in >> word;) {
  }
  int64_t number = 0;
  return in >> number ? std::optional(number) : std::nullopt;
}

int usable_cores(pid_t process, const std::filesystem::path& root) {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(process, sizeof(allowed), &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : std::thread::hardware_concurrency();
  for (const auto& [folder, is_version_2] : control_groups(root, "cpu")) {
    int64_t quota = 0;  // "max" and -1 are none
    int64_t period = 0;
    if (is_version_2) {
      std::ifstream(folder / "cpu.max") >> quota >> period;
    } else {
      quota = number_in(folder / "cpu.cfs_quota_us").value_or(0);
      period = number_in(folder / "cpu.cfs_period_us").value_or(0);
    }
    if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

}  // namespace cleave
