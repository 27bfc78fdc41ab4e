#include "framework/tables/sharding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "framework/base/simd.h"

namespace cleave {

void low_bytes_of_shards(std::span<const int64_t> ids, uint32_t shards, uint8_t mask,
                         uint8_t* out) {
  vectorized(
      [=, from = ids.data(), count = ids.size(), shift = kShardBits - std::countr_zero(shards)] {
        uint8_t* __restrict to = out;
        for (size_t i = 0; i < count; ++i)
          to[i] = (mix_bits(from[i]) >> (64U - kShardBits) >> shift) & mask;
      });
}

void select_part(std::span<const int64_t> ids, int part, int parts, std::vector<uint32_t>& places) {
  constexpr size_t kAtOnce = 1024;
  places.resize(ids.size());
  if (parts == 1) return std::iota(places.begin(), places.end(), 0);
  const unsigned least = part * 256 / parts;
  const unsigned width = ((part + 1) * 256 / parts) - least;
  std::array<uint8_t, kAtOnce> bytes;  // NOLINT(*-member-init)
  uint32_t* end = places.data();
  for (size_t first = 0; first < ids.size(); first += kAtOnce) {
    const size_t count = std::min(kAtOnce, ids.size() - first);
    low_bytes_of_shards(ids.subspan(first, count), kLogicalShards, 0xFF, bytes.data());
    for (size_t i = 0; i < count; ++i) {
      *end = first + i;
      end += bytes[i] - least < width ? 1 : 0;
    }
  }
  places.resize(end - places.data());
}

}  // namespace cleave
