#pragma once

#include <cstdint>
#include <type_traits>

namespace cleave {

enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };

// The widest instruction set that this CPU has and CLEAVE_ISA allows.
Isa cpu_isa();

#ifdef __x86_64__
#define CLEAVE_AVX2 gnu::target("avx2,fma")
#define CLEAVE_AVX512 gnu::target("avx2,fma,avx512f,avx512vl,avx512dq,avx512bw")
#else
#define CLEAVE_AVX2
#define CLEAVE_AVX512
#endif

// Everything that `loop` calls is inlined, and so compiled for the one instruction set without
// leaving a shared copy of any function that an older CPU might run.
template <typename Loop>
[[gnu::flatten, CLEAVE_AVX2]] void run_with_avx2(Loop loop) {
  loop();
}
template <typename Loop>
[[gnu::flatten, CLEAVE_AVX512]] void run_with_avx512(Loop loop) {
  loop();
}

// Runs a lambda compiled for vectors of so many floats, which the CPU must have.
template <int kLanes, typename Loop>
void with_lanes(Loop loop) {
  if constexpr (kLanes == 16) {
    run_with_avx512(loop);
  } else if constexpr (kLanes == 8) {
    run_with_avx2(loop);
  } else {
    loop();
  }
}

// The floats in a vector of cpu_isa().
inline int vector_lanes() {
  static const int lanes = 4 << static_cast<int>(cpu_isa());
  return lanes;
}

// Calls choose(vector_lanes()), as a constant.
template <typename Choose>
void by_lanes(Choose choose) {
  const int lanes = vector_lanes();
  if (lanes == 16) {
    choose(std::integral_constant<int, 16>());
  } else if (lanes == 8) {
    choose(std::integral_constant<int, 8>());
  } else {
    choose(std::integral_constant<int, 4>());
  }
}

// Runs a lambda compiled for cpu_isa(). Without contraction, all versions give the same bits.
// Capture by value, so that the compiler knows that stores leave the bounds alone, and throw
// outside of it.
template <typename Loop>
void vectorized(Loop loop) {
  by_lanes([&](auto lanes) { with_lanes<lanes>(loop); });
}

}  // namespace cleave
