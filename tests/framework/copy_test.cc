#include "framework/base/copy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "framework/base/thread_pool.h"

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

TEST(CopyOnThreads, WritesEachCopyWholeAndNothingBetweenThem) {
  ThreadPool pool(3);
  const ThreadPool::Use use(&pool);
  std::vector<uint8_t> from(1'000'000);
  std::ranges::generate(from, [n = 0]() mutable { return 1 + (n++ % 251); });
  for (const std::vector<size_t>& sizes :
       {std::vector<size_t>{}, {5, 0, 7}, {262'144}, {131'073, 0, 1, 700'001, 131'071}}) {
    std::vector<uint8_t> expected(from.size());
    std::vector<uint8_t> to(from.size());
    std::vector<ByteCopy> copies;
    for (size_t at = 0; const size_t size : sizes) {
      std::copy_n(&from[at], size, &expected[at + 1]);
      copies.push_back({std::as_bytes(std::span(from).subspan(at, size)),
                        &std::as_writable_bytes(std::span(to))[at + 1]});
      at += size + 3;
    }

    copy_on_threads(copies);

    EXPECT_TRUE(to == expected) << sizes.size() << " copies";
  }
}

}  // namespace
}  // namespace cleave
