#include "framework/tables/sharding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "framework/base/error.h"
#include "framework/base/simd.h"
#include "framework/base/thread_pool.h"

namespace cleave {

void check_quotas(const Var& table, std::span<const int64_t> ids) {
  const auto max_rows = table.attrs.get_if<int64_t>("max_rows");
  if (!max_rows) return;
  const uint32_t shards = table.shards();
  std::vector<size_t> counts(shards);
  for (const int64_t id : ids) {
    const uint32_t shard = shard_of(id, shards);
    if (++counts[shard] <= quota_of(shard, shards, *max_rows)) continue;
    fail(
        "cannot write {} rows to '{}': with max_rows {}, it has room for {} rows whose ids hash to "
        "one range, and they have more. Give it a larger max_rows",
        ids.size(), table.name, *max_rows, quota_of(shard, shards, *max_rows));
  }
}

int parts_for(int64_t portions) {
  const int threads = std::min<int>(parallel_threads(), kMostStripes);
  return portions >= threads ? threads
                             : static_cast<int>(std::bit_floor(std::max<uint64_t>(portions, 1)));
}

void find_stripes(std::span<const int64_t> ids, uint32_t shards, uint32_t stripes, uint8_t* out) {
  const uint64_t shift = kShardBits - std::countr_zero(shards);
  vectorized([=, from = ids.data(), count = ids.size()] {
    uint8_t* __restrict to = out;
    for (size_t i = 0; i < count; ++i)
      to[i] = (mix_bits(from[i]) >> (64U - kShardBits) >> shift) & (stripes - 1);
  });
}

void select_part(std::span<const int64_t> ids, const ThreadPart& part,
                 std::vector<uint32_t>& places) {
  constexpr size_t kAtOnce = 1024;
  places.resize(ids.size());
  if (part.parts == 1) return std::iota(places.begin(), places.end(), 0);
  std::array<uint8_t, kMostStripes> is_own{};
  for (size_t stripe = part.number; stripe < part.stripes; stripe += part.parts) is_own[stripe] = 1;
  std::array<uint8_t, kAtOnce> stripes;  // NOLINT(*-member-init)
  uint32_t* end = places.data();
  for (size_t first = 0; first < ids.size(); first += kAtOnce) {
    const size_t count = std::min(kAtOnce, ids.size() - first);
    find_stripes(ids.subspan(first, count), part.shards, part.stripes, stripes.data());
    for (size_t i = 0; i < count; ++i) {
      *end = first + i;
      end += is_own[stripes[i]];
    }
  }
  places.resize(end - places.data());
}

}  // namespace cleave
