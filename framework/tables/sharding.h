#pragma once

#include <cstdint>

#include "framework/base/hash.h"

namespace cleave {

// An id belongs to a logical shard for good; only the dealing of shards depends on the cluster.
inline constexpr uint32_t kShardBits = 16;
inline constexpr uint32_t kLogicalShards = 1U << kShardBits;

constexpr uint16_t shard_of_hash(uint64_t hash) { return hash >> (64U - kShardBits); }
constexpr uint32_t shard_of(int64_t id) { return shard_of_hash(mix_bits(id)); }

// Each pserver owns a run of consecutive shards.
constexpr int owner_of_shard(uint64_t shard, int pservers) {
  return static_cast<int>((shard * static_cast<uint64_t>(pservers)) >> kShardBits);
}
constexpr int owner_of(int64_t id, int pservers) { return owner_of_shard(shard_of(id), pservers); }

}  // namespace cleave
