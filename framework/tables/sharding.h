#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "framework/base/hash.h"
#include "framework/ir/program.h"

// An id belongs to a logical shard for good; only the dealing of shards depends on the cluster. A
// table with few shards joins neighbours: see Var::shards.
namespace cleave {

inline constexpr uint32_t kShardBits = 16;
static_assert(kLogicalShards == 1U << kShardBits);

constexpr uint16_t shard_of_hash(uint64_t hash) { return hash >> (64U - kShardBits); }
constexpr uint32_t shard_of(int64_t id, uint32_t shards = kLogicalShards) {
  return (shard_of_hash(mix_bits(id)) * shards) >> kShardBits;
}

// Each pserver owns a run of consecutive shards.
constexpr int owner_of_shard(uint64_t shard, int pservers) {
  return static_cast<int>((shard * static_cast<uint64_t>(pservers)) >> kShardBits);
}
// `shards` is a power of two.
constexpr int owner_of(int64_t id, int pservers, uint32_t shards = kLogicalShards) {
  return owner_of_shard(shard_of(id) & -(kLogicalShards / shards), pservers);
}

// A shard's part of max_rows.
constexpr size_t quota_of(uint32_t shard, uint32_t shards, int64_t max_rows) {
  return (max_rows / shards) + (shard < max_rows % shards ? 1 : 0);
}
// Throws unless the table can hold rows for all these distinct ids at once.
void check_quotas(const Var& table, std::span<const int64_t> ids);

// Threads divide a pserver's ids by the low bits of their shards, which give their stripes.
inline constexpr uint32_t kMostStripes = 256;

// A power of two, of which each thread gets about as many.
constexpr uint32_t stripes_for_threads(uint32_t threads) {
  return std::min(std::has_single_bit(threads) ? threads : std::bit_ceil(4 * threads),
                  kMostStripes);
}
// How many threads should share so many portions of work.
int parts_for(int64_t portions);
void find_stripes(std::span<const int64_t> ids, uint32_t shards, uint32_t stripes, uint8_t* out);

// One of so many threads. It has the stripes s for which s % parts is its number.
struct ThreadPart {
  int number;
  int parts;
  uint32_t stripes = stripes_for_threads(parts);
  uint32_t shards = kLogicalShards;
};
// Gives the places of its ids.
void select_part(std::span<const int64_t> ids, const ThreadPart& part,
                 std::vector<uint32_t>& places);

}  // namespace cleave
