#include "framework/base/simd.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "framework/base/error.h"

namespace cleave {
namespace {

Isa widest_supported() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

Isa widest_allowed() {
  const char* setting = std::getenv("CLEAVE_ISA");
  const std::string_view name = setting == nullptr ? "" : setting;
  if (name.empty() || name == "avx512") return Isa::kAvx512;
  if (name == "avx2") return Isa::kAvx2;
  if (name == "baseline") return Isa::kBaseline;
  fail("CLEAVE_ISA must be baseline, avx2 or avx512, not '{}'", name);
}

}  // namespace

Isa cpu_isa() {
  static const Isa isa = std::min(widest_supported(), widest_allowed());
  return isa;
}

}  // namespace cleave
