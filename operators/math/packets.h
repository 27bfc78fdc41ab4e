#pragma once

// Each file that includes this is compiled for another instruction set, and so first renames
// Eigen's namespace. All else here is inlined or local to that file.
#define EIGEN_FAST_MATH 0  // which would approximate roots

#include <Eigen/Core>
#include <cstring>
#include <limits>
#include <unsupported/Eigen/SpecialFunctions>

#include "operators/math/binary.h"
#include "operators/math/vector_math.h"

namespace cleave::math {
namespace {  // NOLINT(cert-dcl59-cpp, google-build-namespaces, misc-anonymous-namespace-in-header)

namespace eigen = Eigen::internal;
using Packet = eigen::packet_traits<float>::type;
constexpr int64_t kPacket = sizeof(Packet) / sizeof(float);

struct OnPackets {
  static Packet abs(Packet x) { return eigen::pabs(x); }
  static Packet sqrt(Packet x) { return eigen::psqrt(x); }
  static Packet tanh(Packet x) { return x == x ? eigen::ptanh(x) : x; }
  // Eigen's reaches neither end of the floats. Some CPUs are slow to underflow, as the masked
  // scores of a softmax would, so those skip the arithmetic.
  static Packet exp(Packet x) {
    constexpr float kUp = 78962960182681.0F;  // exp(32)
    const Packet shift = x < -80.0F  ? (x < -104.0F ? -x : Packet{} + 32)
                         : x > 80.0F ? Packet{} - 32
                                     : Packet{};
    const Packet factor = x < -80.0F  ? Packet{} + (1 / kUp)
                          : x > 80.0F ? Packet{} + kUp
                                      : Packet{} + 1;
    return x < -104.0F ? Packet{} : eigen::pexp(Packet(x + shift)) * factor;
  }
  // Eigen takes a subnormal number for the least normal one.
  static Packet log(Packet x) {
    constexpr float kLeast = std::numeric_limits<float>::min();
    const Packet result = eigen::plog(x < kLeast ? x * 0x1p24F : x);
    return x < kLeast ? result - (24 * std::numbers::ln2_v<float>) : result;
  }
  static Packet log1p(Packet x) { return abs(x) < 1e-8F ? x : eigen::plog1p(x); }
  // Far out, the error of erf would be multiplied by a large x.
  static Packet normal_cdf(Packet x) {
    const Packet near = (eigen::perf(Packet(x * kRootOfHalf)) + 1) * 0.5F;
    return abs(x) > 5.4F ? (x > 0 ? Packet{} + 1 : Packet{}) : near;
  }
};

template <Packet (*kFunction)(Packet, Packet)>
[[gnu::flatten]] void map(const float* a, const float* b, float* out, int64_t count) {
  int64_t at = 0;
  for (; at + kPacket <= count; at += kPacket) {
    eigen::pstoreu(out + at,
                   kFunction(eigen::ploadu<Packet>(a + at), eigen::ploadu<Packet>(b + at)));
  }
  if (at == count) return;
  // Eigen's scalar functions round differently.
  const size_t bytes = (count - at) * sizeof(float);
  Packet left{};
  Packet right{};
  std::memcpy(&left, a + at, bytes);
  std::memcpy(&right, b + at, bytes);
  const Packet result = kFunction(left, right);
  std::memcpy(out + at, &result, bytes);
}

template <typename F>
Packet value_of(Packet x, Packet /*unused*/) {
  return F::template value<OnPackets>(x);
}

template <typename... F>
constexpr Maps make_maps(std::tuple<F...> /*functions*/) {
  return {{MapsOf<F>{map<value_of<F>>, map<F::template gradient<OnPackets, Packet>>}...},
          map<SigmoidCrossEntropy::of<OnPackets, Packet>>};
}

}  // namespace
}  // namespace cleave::math
