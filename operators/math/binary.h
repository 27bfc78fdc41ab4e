#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "framework/base/hash.h"
#include "framework/base/host_device.h"
#include "operators/math/unary.h"

// Functions of two elements, on any device, beyond those of <functional>.
namespace cleave::math {

template <typename Function>
struct WrappingAround {
  CLEAVE_HOST_DEVICE int64_t operator()(uint64_t a, uint64_t b) const {
    return static_cast<int64_t>(Function{}(a, b));
  }
};

struct Normalize {
  CLEAVE_HOST_DEVICE float operator()(float a, float b) const { return b == 0 ? 0 : a / b; }
};

struct Mask {
  CLEAVE_HOST_DEVICE float operator()(float x, float condition) const {
    return condition != 0 ? x : 0;
  }
};

// These two keep a NaN on either side.
struct Maximum {
  CLEAVE_HOST_DEVICE float operator()(float a, float b) const {
    return a < b || std::isnan(b) ? b : a;
  }
};
struct Minimum {
  CLEAVE_HOST_DEVICE float operator()(float a, float b) const {
    return b < a || std::isnan(b) ? b : a;
  }
};

struct SigmoidCrossEntropy {
  CLEAVE_FORMULA of(T logit, T label) {
    return Relu::value<M>(logit) - (logit * label) + Softplus::excess<M>(logit);
  }
  CLEAVE_HOST_DEVICE float operator()(float logit, float label) const { return of(logit, label); }
};

// The complement keeps the pair (0, b) from being the plain hash of b.
struct Cross {
  CLEAVE_HOST_DEVICE int64_t operator()(uint64_t a, uint64_t b) const {
    return static_cast<int64_t>(mix_bits(mix_bits(~a) + b));
  }
};

}  // namespace cleave::math
