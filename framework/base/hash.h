#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

struct XXH3_state_s;

namespace cleave {

// Initial values, shards and fingerprints depend on these, so their results never change.

// SplitMix64's increment: the draws are mix_bits of a counter that rises by this.
inline constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15ULL;

// A bijection that spreads every input bit over the result (SplitMix64's finalizer).
constexpr uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31U);
}

// XXH3, 64 bits.
uint64_t hash_bytes(std::string_view bytes, uint64_t seed = 0);

// What hash_bytes gives, for bytes that come in pieces.
class Checksum {
 public:
  Checksum();

  void add(std::span<const std::byte> bytes);
  [[nodiscard]] uint64_t value() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

}  // namespace cleave
