#pragma once

#include <cstdint>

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

// Runs a lambda compiled for cpu_isa(). Without contraction, all versions give the same bits.
// Capture by value, so that the compiler knows that stores leave the bounds alone, and throw
// outside of it.
template <typename Loop>
void vectorized(Loop loop) {
  const Isa isa = cpu_isa();
  if (isa == Isa::kAvx512) {
    run_with_avx512(loop);
  } else if (isa == Isa::kAvx2) {
    run_with_avx2(loop);
  } else {
    loop();
  }
}

}  // namespace cleave
