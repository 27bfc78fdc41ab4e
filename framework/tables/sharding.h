#pragma once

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

// Threads divide ids by these bits, in which a pserver's consecutive shards differ most.
void low_bytes_of_shards(std::span<const int64_t> ids, uint32_t shards, uint8_t mask, uint8_t* out);
// Gives the places of the ids that one of so many threads takes.
void select_part(std::span<const int64_t> ids, int part, int parts, std::vector<uint32_t>& places);

}  // namespace cleave
