#include "operators/rows.h"

#include "framework/base/error.h"

namespace cleave {

void check_ids(std::span<const int64_t> ids, std::string_view table, int64_t bound,
               std::optional<int64_t> padding_id) {
  if (bound < 0) return;
  for (const int64_t id : ids) {
    if ((id < 0 || id >= bound) && id != padding_id) {
      fail("the id {} is outside '{}', which has {} rows (ids 0 to {})", id, table, bound,
           bound - 1);
    }
  }
}

}  // namespace cleave
