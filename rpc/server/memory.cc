// How a Pserver holds its tables to the memory limit.
#include <fmt/format.h>

#include <algorithm>

#include "rpc/server/pserver.h"

namespace cleave {

void Pserver::count_table_bytes(uint64_t plan) {
  const auto found = plans_.find(plan);
  const int64_t bytes = found == plans_.end() ? 0 : found->second->blocks().table_bytes();
  table_bytes_ += bytes - std::exchange(table_bytes_of_[plan], bytes);
}

std::string Pserver::find_shortage(int64_t more) {
  return memory_.check(options_.all_table_bytes ? options_.all_table_bytes() : table_bytes_, more);
}

std::string Pserver::check_memory() {
  if (const std::string failure = spill_ == nullptr ? "" : spill_->failure(); !failure.empty()) {
    return fmt::format("{} has no room for more rows: {}. The job can still save", name(), failure);
  }
  const std::string shortage = find_shortage(0);
  if (shortage.empty()) return {};
  Names tables;
  for (const auto& [number, other] : plans_) {
    if (!is_busy(number))
      std::ranges::move(other->blocks().describe_tables(), std::back_inserter(tables));
  }
  return fmt::format("{} {}: {}. The job can still save. {}", name(), shortage,
                     fmt::join(tables, ", "),
                     spill_ == nullptr ? kSpillAdvice : "Give it a lower --memory-limit");
}

}  // namespace cleave
