#include "framework/base/hash.h"

#include "framework/base/xxh3.h"

namespace cleave {

uint64_t hash_bytes(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace cleave
