#pragma once

#include <cstdint>

#include "framework/base/hash.h"

namespace cleave {

// An id belongs to a logical shard for good; only the dealing of shards depends on the cluster.
inline constexpr uint32_t kShardBits = 16;
inline constexpr uint32_t kLogicalShards = 1U << kShardBits;

constexpr uint32_t shard_of(int64_t id) {
  return mix_bits(static_cast<uint64_t>(id)) >> (64U - kShardBits);
}

// Each pserver owns a run of consecutive shards.
constexpr int owner_of(int64_t id, int pservers) {
  return static_cast<int>((uint64_t{shard_of(id)} * static_cast<uint64_t>(pservers)) >> kShardBits);
}

}  // namespace cleave
