#include "framework/tables/spill.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/tables/memory_watch.h"

namespace cleave {

Spill::Spill(const std::filesystem::path& folder, std::optional<int64_t> limit, int processes)
    : disk_(folder),
      limit_(limit ? *limit : MemoryWatch(std::nullopt).available() / 2 / processes) {}

int64_t Spill::bytes() const {
  int64_t bytes = 0;
  for (const Member* member : members_) bytes += member->bytes();
  return bytes;
}

bool Spill::make_room(int64_t more) {
  if (has_failed_ || bytes() + more <= limit_) return false;
  try {
    while (bytes() + more > limit_ && std::ranges::any_of(members_, &Member::has_rows_in_memory)) {
      if (members_[turn_ % members_.size()]->shed()) ++turn_;
    }
    if (bytes() > limit_) {
      fail(
          "with all rows on disk, the tables still take {} bytes, and the memory limit is {}. "
          "Raise it: "
          "it must hold the index of those rows, and the counts of admit_after",
          bytes(), limit_);
    }
  } catch (const Error& error) {
    failure_ = error.what();
    has_failed_ = true;
  }
  return true;
}

void Spill::check() const {
  if (has_failed_) throw Error(failure_);
}

}  // namespace cleave
