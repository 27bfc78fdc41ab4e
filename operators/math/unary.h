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

CLEAVE_HOST_DEVICE inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// A function has the names of its two ops, value(x), and gradient(x or the value, dy).
struct FromInput {
  static constexpr bool kFromOutput = false;
  static constexpr bool kVectorizes = false;
};
struct FromOutput : FromInput {
  static constexpr bool kFromOutput = true;
};

struct Relu : FromOutput {
  static constexpr std::array kNames{"relu", "relu_grad"};
  static constexpr bool kVectorizes = true;
  CLEAVE_HOST_DEVICE static float value(float x) { return x < 0 ? 0 : x; }  // keeps a NaN
  CLEAVE_HOST_DEVICE static float gradient(float y, float dy) { return y > 0 ? dy : 0; }
};

struct Square : FromInput {
  static constexpr std::array kNames{"square", "square_grad"};
  static constexpr bool kVectorizes = true;
  CLEAVE_HOST_DEVICE static float value(float x) { return x * x; }
  CLEAVE_HOST_DEVICE static float gradient(float x, float dy) { return 2 * x * dy; }
};

struct Sigmoid : FromOutput {
  static constexpr std::array kNames{"sigmoid", "sigmoid_grad"};
  CLEAVE_HOST_DEVICE static float value(float x) { return sigmoid(x); }
  CLEAVE_HOST_DEVICE static float gradient(float y, float dy) { return dy * y * (1 - y); }
};

struct Tanh : FromOutput {
  static constexpr std::array kNames{"tanh", "tanh_grad"};
  CLEAVE_HOST_DEVICE static float value(float x) { return std::tanh(x); }
  CLEAVE_HOST_DEVICE static float gradient(float y, float dy) { return dy * (1 - (y * y)); }
};

struct Softplus : FromInput {
  static constexpr std::array kNames{"softplus", "softplus_grad"};
  CLEAVE_HOST_DEVICE static float value(float x) {
    return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)));
  }
  CLEAVE_HOST_DEVICE static float gradient(float x, float dy) { return dy * sigmoid(x); }
};

struct Gelu : FromInput {
  static constexpr std::array kNames{"gelu", "gelu_grad"};
  static constexpr float kRootOfHalf = std::numbers::sqrt2_v<float> / 2;
  CLEAVE_HOST_DEVICE static float normal_cdf(float x) { return std::erfc(-x * kRootOfHalf) / 2; }
  CLEAVE_HOST_DEVICE static float value(float x) { return x * normal_cdf(x); }
  CLEAVE_HOST_DEVICE static float gradient(float x, float dy) {
    const float density = std::exp(-x * x / 2) * kRootOfHalf * std::numbers::inv_sqrtpi_v<float>;
    return dy * (normal_cdf(x) + (x * density));
  }
};

struct Exp : FromOutput {
  static constexpr std::array kNames{"exp", "exp_grad"};
  CLEAVE_HOST_DEVICE static float value(float x) { return std::exp(x); }
  CLEAVE_HOST_DEVICE static float gradient(float y, float dy) { return dy * y; }
};

struct Log : FromInput {
  static constexpr std::array kNames{"log", "log_grad"};
  CLEAVE_HOST_DEVICE static float value(float x) { return std::log(x); }
  CLEAVE_HOST_DEVICE static float gradient(float x, float dy) { return dy / x; }
};

struct Log1p : FromInput {
  static constexpr std::array kNames{"log1p", "log1p_grad"};
  CLEAVE_HOST_DEVICE static float value(float x) { return std::log1p(x); }
  CLEAVE_HOST_DEVICE static float gradient(float x, float dy) { return dy / (1 + x); }
};

struct Sqrt : FromOutput {
  static constexpr std::array kNames{"sqrt", "sqrt_grad"};
  CLEAVE_HOST_DEVICE static float value(float x) { return std::sqrt(x); }
  CLEAVE_HOST_DEVICE static float gradient(float y, float dy) { return dy / (2 * y); }
};

struct Abs : FromInput {
  static constexpr std::array kNames{"abs", "abs_grad"};
  CLEAVE_HOST_DEVICE static float value(float x) { return std::abs(x); }
  CLEAVE_HOST_DEVICE static float gradient(float x, float dy) {
    return x == 0 ? 0 : dy * std::copysign(1.0F, x);
  }
};

using Functions =
    std::tuple<Relu, Square, Sigmoid, Tanh, Softplus, Gelu, Exp, Log, Log1p, Sqrt, Abs>;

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
