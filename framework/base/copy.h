#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace cleave {

// Stores past the cache do not first read what they overwrite. memcpy chooses them for one large
// copy, but cannot know of one that is made in small steps.
enum class Stores : uint8_t { kCached, kPastCache };

// The two must not overlap.
void copy_memory(std::span<const std::byte> from, std::byte* to, Stores stores);

}  // namespace cleave
