#include "framework/base/copy.h"

#include <algorithm>
#include <memory>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace cleave {

void copy_memory(std::span<const std::byte> from, std::byte* to, [[maybe_unused]] Stores stores) {
#ifdef __x86_64__
  constexpr size_t kLine = 64;
  void* first_line = to;
  size_t rest = from.size();
  if (stores == Stores::kPastCache && std::align(kLine, kLine, first_line, rest) != nullptr) {
    const size_t head = from.size() - rest;
    const size_t end = head + (rest / kLine * kLine);
    std::copy_n(from.data(), head, to);
    for (size_t at = head; at < end; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(&from[at])));
    }
    _mm_sfence();
    std::ranges::copy(from.subspan(end), to + end);
    return;
  }
#endif
  std::ranges::copy(from, to);
}

}  // namespace cleave
