#include "operators/math/peak.h"

#include <algorithm>
#include <chrono>

#include "framework/base/thread_pool.h"
#include "operators/math/gemm.h"
#include "operators/math/operands.h"

namespace cleave::math {
namespace {

double most_per_second(const auto& work) {
  std::chrono::duration<double> least(1);
  for (int round = 0; round < 500; ++round) {
    const auto start = std::chrono::steady_clock::now();
    work();
    least = std::min<decltype(least)>(least, std::chrono::steady_clock::now() - start);
  }
  return 1 / least.count();
}

}  // namespace

Peak measure_peak() {
  constexpr int64_t kRows = 96;
  constexpr int64_t kDepth = 256;
  constexpr int64_t kColumns = 64;
  constexpr int64_t kFloats = kRows * kDepth;
  const ThreadPool::Use alone(nullptr);
  Tensor room(DType::kFloat32, {(2 * kFloats) + Panels::size_of(kDepth, kColumns)});
  std::ranges::fill(room.write<float>(), 1.0F);
  float* const from = room.write<float>().data();
  float* const to = from + kFloats;
  const Panels b = Panels::pack({from, kDepth, kColumns}, to + kFloats);
  const auto product = [&] { multiply({from, kRows, kDepth}, b, {to, kColumns}); };
  const auto copy = [&] {
    copy_runs(reinterpret_cast<std::byte*>(to), 0, reinterpret_cast<std::byte*>(from), 0, 1,
              kFloats, DType::kFloat32);
  };
  return {.flops = 2.0 * kFloats * kColumns * most_per_second(product),
          .bytes = 2.0 * kFloats * sizeof(float) * most_per_second(copy)};
}

}  // namespace cleave::math
