#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <tuple>

#include "framework/base/hash.h"
#include "framework/base/host_device.h"

// Functions of one element, on any device.
namespace cleave::math {

inline constexpr float kRootOfHalf = std::numbers::sqrt2_v<float> / 2;

// The formulas below take their maths from this or, for vectors of floats, from packets.h.
struct OnFloats {
  CLEAVE_HOST_DEVICE static float abs(float x) { return std::abs(x); }
  CLEAVE_HOST_DEVICE static float sqrt(float x) { return std::sqrt(x); }
  CLEAVE_HOST_DEVICE static float tanh(float x) { return std::tanh(x); }
  CLEAVE_HOST_DEVICE static float exp(float x) { return std::exp(x); }
  CLEAVE_HOST_DEVICE static float log(float x) { return std::log(x); }
  CLEAVE_HOST_DEVICE static float log1p(float x) { return std::log1p(x); }
  CLEAVE_HOST_DEVICE static float normal_cdf(float x) { return std::erfc(-x * kRootOfHalf) / 2; }
};

#define CLEAVE_FORMULA                         \
  template <typename M = OnFloats, typename T> \
  CLEAVE_HOST_DEVICE static T

// A function has the names of its two ops, value(x), and gradient(x or the value, dy).
struct FromInput {
  static constexpr bool kFromOutput = false;
};
struct FromOutput {
  static constexpr bool kFromOutput = true;
};

struct Relu : FromOutput {
  static constexpr std::array kNames{"relu", "relu_grad"};
  CLEAVE_FORMULA value(T x) { return x < 0 ? T{} : x; }  // keeps a NaN
  CLEAVE_FORMULA gradient(T y, T dy) { return y > 0 ? dy : T{}; }
};

struct Square : FromInput {
  static constexpr std::array kNames{"square", "square_grad"};
  CLEAVE_FORMULA value(T x) { return x * x; }
  CLEAVE_FORMULA gradient(T x, T dy) { return 2 * x * dy; }
};

struct Sigmoid : FromOutput {
  static constexpr std::array kNames{"sigmoid", "sigmoid_grad"};
  CLEAVE_FORMULA value(T x) { return 1 / (1 + M::exp(-x)); }
  CLEAVE_FORMULA gradient(T y, T dy) { return dy * y * (1 - y); }
};

struct Logit : FromInput {
  static constexpr std::array kNames{"logit", "logit_grad"};
  static constexpr float kLeast = 1e-30F;  // keeps it finite at 0 and 1
  CLEAVE_FORMULA at_least(T x) { return x < kLeast ? T{} + kLeast : x; }
  CLEAVE_FORMULA slope(T x) { return x < kLeast ? T{} : 1 / x; }
  // Beyond 0 and 1, the quotient by kLeast could overflow, so its logarithm is added.
  CLEAVE_FORMULA value(T x) {
    constexpr float kOfLeast = 30 * std::numbers::ln10_v<float>;
    const T quotient = (x < 0 ? T{} + 1 : at_least<M>(x)) / (x > 1 ? T{} + 1 : at_least<M>(1 - x));
    return M::log(quotient) + (x < 0 ? T{} - kOfLeast : x > 1 ? T{} + kOfLeast : T{});
  }
  CLEAVE_FORMULA gradient(T x, T dy) { return dy * (slope<M>(x) + slope<M>(1 - x)); }
};

struct Tanh : FromOutput {
  static constexpr std::array kNames{"tanh", "tanh_grad"};
  CLEAVE_FORMULA value(T x) { return M::tanh(x); }
  CLEAVE_FORMULA gradient(T y, T dy) { return dy * (1 - (y * y)); }
};

struct Softplus : FromInput {
  static constexpr std::array kNames{"softplus", "softplus_grad"};
  // What it has over a ReLU.
  CLEAVE_FORMULA excess(T x) { return M::log1p(M::exp(-M::abs(x))); }
  CLEAVE_FORMULA value(T x) { return Relu::value<M>(x) + excess<M>(x); }
  CLEAVE_FORMULA gradient(T x, T dy) { return dy * Sigmoid::value<M>(x); }
};

struct Gelu : FromInput {
  static constexpr std::array kNames{"gelu", "gelu_grad"};
  CLEAVE_FORMULA value(T x) { return x * M::normal_cdf(x); }
  CLEAVE_FORMULA gradient(T x, T dy) {
    const T density = M::exp(-x * x / 2) * kRootOfHalf * std::numbers::inv_sqrtpi_v<float>;
    return dy * (M::normal_cdf(x) + (x * density));
  }
};

struct Exp : FromOutput {
  static constexpr std::array kNames{"exp", "exp_grad"};
  CLEAVE_FORMULA value(T x) { return M::exp(x); }
  CLEAVE_FORMULA gradient(T y, T dy) { return dy * y; }
};

struct Log : FromInput {
  static constexpr std::array kNames{"log", "log_grad"};
  CLEAVE_FORMULA value(T x) { return M::log(x); }
  CLEAVE_FORMULA gradient(T x, T dy) { return dy / x; }
};

struct Log1p : FromInput {
  static constexpr std::array kNames{"log1p", "log1p_grad"};
  CLEAVE_FORMULA value(T x) { return M::log1p(x); }
  CLEAVE_FORMULA gradient(T x, T dy) { return dy / (1 + x); }
};

struct Sqrt : FromOutput {
  static constexpr std::array kNames{"sqrt", "sqrt_grad"};
  CLEAVE_FORMULA value(T x) { return M::sqrt(x); }
  CLEAVE_FORMULA gradient(T y, T dy) { return dy / (2 * y); }
};

struct Abs : FromInput {
  static constexpr std::array kNames{"abs", "abs_grad"};
  CLEAVE_FORMULA value(T x) { return M::abs(x); }
  CLEAVE_FORMULA gradient(T x, T dy) { return x == 0 ? T{} : x < 0 ? -dy : dy; }
};

using Functions =
    std::tuple<Relu, Square, Sigmoid, Logit, Tanh, Softplus, Gelu, Exp, Log, Log1p, Sqrt, Abs>;

CLEAVE_HOST_DEVICE inline bool fits_int64(float x) { return std::abs(x) < 0x1p63F; }

struct HashId {
  HashId(int64_t seed, int64_t buckets) : key(mix_bits(seed)), buckets(buckets) {}

  CLEAVE_HOST_DEVICE int64_t operator()(uint64_t id) const {
    const uint64_t bits = mix_bits(id + key);
    return static_cast<int64_t>(buckets == 0 ? bits : bits % buckets);
  }

  uint64_t key;
  uint64_t buckets;  // 0 for all 64 bits
};

// The factor for each element, by its place.
struct Dropout {
  Dropout(double rate, uint64_t key)
      : threshold(static_cast<uint64_t>(std::ldexp(rate, 64))),
        kept(static_cast<float>(1 / (1 - rate))),
        key(key) {}

  CLEAVE_HOST_DEVICE float operator()(uint64_t place) const {
    return kept * static_cast<float>(mix_bits(key + ((place + 1) * kGoldenRatio)) >= threshold);
  }

  uint64_t threshold;
  float kept;
  uint64_t key;
};

}  // namespace cleave::math
