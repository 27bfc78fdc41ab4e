#include "framework/base/copy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace cleave {
namespace {

TEST(CopyMemory, PastTheCacheWritesJustItsBytesAtAnyAlignment) {
  std::vector<uint8_t> from(250);
  std::iota(from.begin(), from.end(), 1);
  for (size_t offset = 0; offset < 64; ++offset) {
    for (size_t size = 0; size <= from.size(); ++size) {
      std::vector<uint8_t> expected(400);
      std::copy_n(from.data(), size, &expected[offset]);
      std::vector<uint8_t> to(400);

      copy_memory(std::as_bytes(std::span(from).first(size)),
                  &std::as_writable_bytes(std::span(to))[offset], Stores::kPastCache);

      ASSERT_EQ(to, expected) << size << " bytes at " << offset;
    }
  }
}

}  // namespace
}  // namespace cleave
