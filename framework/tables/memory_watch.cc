#include "framework/tables/memory_watch.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "framework/base/host.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kGrowthBetweenLooks = 4 * kMiB;

// The machine's memory, or what a control group allows.
struct Pool {
  const char* owner;
  int64_t total;
  int64_t left;  // with the cached files that the kernel can drop

  // For the steps under way, the save, and other pservers that grow at the same time.
  [[nodiscard]] int64_t reserve() const { return std::clamp(total / 16, 32 * kMiB, 1024 * kMiB); }
};

struct GroupFiles {
  const char* limit;
  const char* usage;
  std::array<const char*, 2> cached;  // in memory.stat
};

constexpr GroupFiles kVersion1{
    "memory.limit_in_bytes", "memory.usage_in_bytes", {"total_active_file", "total_inactive_file"}};
constexpr GroupFiles kVersion2{"memory.max", "memory.current", {"active_file", "inactive_file"}};

void add_machine(const fs::path& root, std::vector<Pool>& pools) {
  const fs::path info = root / "proc/meminfo";
  const std::optional<int64_t> total = number_in(info, "MemTotal:");
  const std::optional<int64_t> available = number_in(info, "MemAvailable:");
  if (!total || !available) return;
  const int64_t swap = number_in(info, "SwapFree:").value_or(0);
  pools.push_back({"machine", *total * 1024, (*available + swap) * 1024});
}

void add_group(const fs::path& group, const GroupFiles& files, std::vector<Pool>& pools) {
  constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 2;
  const int64_t limit = number_in(group / files.limit).value_or(kUnlimited);
  if (limit >= kUnlimited) return;
  int64_t used = number_in(group / files.usage).value_or(0);
  for (const char* key : files.cached) used -= number_in(group / "memory.stat", key).value_or(0);
  pools.push_back({"control group", limit, limit - used});
}

std::vector<Pool> pools_of_process(const fs::path& root) {
  std::vector<Pool> pools;
  add_machine(root, pools);
  for (const ControlGroup& group : control_groups(root, "memory")) {
    add_group(group.folder, group.is_version_2 ? kVersion2 : kVersion1, pools);
  }
  return pools;
}

}  // namespace

int64_t MemoryWatch::available() const {
  int64_t least = std::numeric_limits<int64_t>::max();
  for (const Pool& pool : pools_of_process(root_))
    least = std::min(least, pool.left - pool.reserve());
  return std::max<int64_t>(least, 0);
}

std::string MemoryWatch::check(int64_t table_bytes, int64_t more) {
  if (limit_ && table_bytes + more > *limit_) {
    return fmt::format("{} its memory limit of {} bytes", more > 0 ? "would pass" : "has reached",
                       *limit_);
  }
  asked_at_ = std::min(asked_at_, table_bytes);
  if (table_bytes + more < asked_at_ + kGrowthBetweenLooks) return {};
  asked_at_ = table_bytes;
  for (const Pool& pool : pools_of_process(root_)) {
    if (pool.left - more >= pool.reserve()) continue;
    return fmt::format("{} out of memory, with {} MiB left of its {}'s {} MiB",
                       more > 0 ? "would run" : "is running",
                       std::max<int64_t>(pool.left, 0) / kMiB, pool.owner, pool.total / kMiB);
  }
  return {};
}

}  // namespace cleave
