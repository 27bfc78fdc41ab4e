#include "rpc/wire/bfloat16.h"

#include <cstring>

#include "framework/base/bfloat16.h"
#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/base/thread_pool.h"

namespace cleave {
namespace {

void convert(size_t count, auto step) {
  constexpr int64_t kLeastShare = 65536;
  parallel_ranges(static_cast<int64_t>(count), kLeastShare, [=](int64_t first, int64_t end) {
    vectorized([=] { for_each_element(end - first, [=](int64_t i) { step(first + i); }); });
  });
}

}  // namespace

Tensor to_bfloat16(const Tensor& floats) {
  const std::span<const float> from = floats.read<float>();
  Tensor halves;
  char* to = halves.reset<char>({2 * floats.size()}).data();
  convert(from.size(), [from = from.data(), to](int64_t i) {
    const uint16_t half = to_bfloat16(from[i]);
    std::memcpy(to + (2 * i), &half, sizeof(half));
  });
  return halves;
}

void from_bfloat16(std::span<const std::byte> halves, std::span<float> floats) {
  convert(floats.size(), [from = halves.data(), to = floats.data()](int64_t i) {
    uint16_t half = 0;
    std::memcpy(&half, from + (2 * i), sizeof(half));
    to[i] = from_bfloat16(half);
  });
}

void round_as_on_wire(Message& message) {
  if (!message.bfloat16) return;
  for (Value& value : message.values) {
    if (value.data.dtype() != DType::kFloat32 || value.data.shape().rank() == 0) continue;
    const Tensor halves = to_bfloat16(value.data);
    from_bfloat16(halves.bytes(), value.data.reset<float>(Shape(value.data.shape())));
  }
}

}  // namespace cleave
