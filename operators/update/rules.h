#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <string_view>
#include <tuple>

#include "framework/base/host_device.h"
#include "operators/update/row_norm.h"
#include "operators/update/updated_rows.h"

// The optimizers' formulas, on any device.
namespace cleave::rules {

// Added to or put under a divisor, it turns 0 / 0 into 0.
inline constexpr float kTiny = std::numeric_limits<float>::min();

// What a rule is made from, anew for each update.
struct Settings {
  const Attrs* attrs;
  double rate = 0;
  int64_t step = 1;  // this update's number, if the rule counts them
  bool table = false;

  [[nodiscard]] double exact(std::string_view name) const { return attrs->get<double>(name); }
  float operator[](std::string_view name) const { return static_cast<float>(exact(name)); }
  [[nodiscard]] float eps(double scale = 1) const {
    return std::max(static_cast<float>(exact("eps") * scale), kTiny);
  }
  [[nodiscard]] double decay() const { return attrs->get_or("weight_decay", 0.0); }
};

// Throws if the op's rate or its count of updates is wrong.
Settings settings_of(const KernelContext& op, const OptimizerLayout& layout);

// A rule changes one element: its operator() takes the gradient, w, and the slots.
struct Rule {
  static constexpr bool kZeroChangesNothing = false;  // when there is no weight decay

  explicit Rule(const Settings& settings)
      : rate(static_cast<float>(settings.rate)), decay(static_cast<float>(settings.decay())) {}

  float rate;
  float decay;
};

// What a KVStore does without an optimizer.
struct Replace : Rule {
  static constexpr std::string_view kName = "replace";
  static constexpr OptimizerLayout kLayout{};
  using Rule::Rule;

  CLEAVE_HOST_DEVICE void operator()(float g, float& w) const { w = g; }
};

struct Sgd : Rule {
  static constexpr std::string_view kName = "sgd";
  static constexpr OptimizerLayout kLayout{};
  static constexpr bool kZeroChangesNothing = true;
  using Rule::Rule;

  CLEAVE_HOST_DEVICE void operator()(float g, float& w) const { w -= rate * (g + (decay * w)); }
};

struct Momentum : Rule {
  static constexpr std::string_view kName = "momentum";
  static constexpr OptimizerLayout kLayout{.slots = 1};

  explicit Momentum(const Settings& settings)
      : Rule(settings),
        momentum(settings["momentum"]),
        of_gradient(settings.attrs->flag("nesterov") ? 1 : 0),
        of_buffer(of_gradient == 1 ? momentum : 1) {}

  CLEAVE_HOST_DEVICE void operator()(float g, float& w, float& buffer) const {
    g += decay * w;
    buffer = (momentum * buffer) + g;
    w -= rate * ((of_gradient * g) + (of_buffer * buffer));
  }

  float momentum;
  float of_gradient;
  float of_buffer;
};

struct Adagrad : Rule {
  static constexpr std::string_view kName = "adagrad";
  static constexpr OptimizerLayout kLayout{.slots = 1};
  static constexpr bool kZeroChangesNothing = true;

  explicit Adagrad(const Settings& settings) : Rule(settings), eps(settings.eps()) {}

  CLEAVE_HOST_DEVICE void operator()(float g, float& w, float& sum) const {
    g += decay * w;
    sum += g * g;
    w -= rate * (g / (std::sqrt(sum) + eps));
  }

  float eps;
};

struct RowWiseAdagrad : Adagrad {
  static constexpr std::string_view kName = "row_wise_adagrad";
  static constexpr OptimizerLayout kLayout{.slots = 1, .slot_per_row = true};
  using Adagrad::Adagrad;

  CLEAVE_HOST_DEVICE void update_row(const float* __restrict g, float* __restrict w, float& sum,
                                     int64_t width) const {
    const auto decayed = [&](int64_t i) { return g[i] + (decay * w[i]); };
    sum += static_cast<float>(row_sum_of_squares(width, decayed) / static_cast<double>(width));
    const float divisor = std::sqrt(sum) + eps;
    for (int64_t i = 0; i < width; ++i) w[i] -= rate * (decayed(i) / divisor);
  }
};

struct RmsProp : Rule {
  static constexpr std::string_view kName = "rmsprop";
  static constexpr OptimizerLayout kLayout{.slots = 1};

  explicit RmsProp(const Settings& settings)
      : Rule(settings),
        alpha(settings["alpha"]),
        rest(static_cast<float>(1 - settings.exact("alpha"))),
        eps(settings.eps()) {}

  CLEAVE_HOST_DEVICE void operator()(float g, float& w, float& square_avg) const {
    g += decay * w;
    square_avg = (alpha * square_avg) + (rest * g * g);
    w -= rate * (g / (std::sqrt(square_avg) + eps));
  }

  float alpha;
  float rest;
  float eps;
};

struct Adam : Rule {
  static constexpr std::string_view kName = "adam";
  static constexpr OptimizerLayout kLayout{.slots = 2, .counts_steps = true};

  explicit Adam(const Settings& settings)
      : Rule(settings),
        rest1(static_cast<float>(1 - settings.exact("beta1"))),
        beta2(settings["beta2"]),
        rest2(static_cast<float>(1 - settings.exact("beta2"))) {
    const auto correction = [&](std::string_view beta) {
      return 1 - std::pow(settings.exact(beta), static_cast<double>(settings.step));
    };
    const double root = std::sqrt(correction("beta2"));
    rate = static_cast<float>(settings.rate * root / correction("beta1"));
    // PyTorch's Adam adds eps after the correction, and its SparseAdam before.
    eps = settings.eps(settings.table ? 1 : root);
  }

  CLEAVE_HOST_DEVICE void operator()(float g, float& w, float& exp_avg, float& exp_avg_sq) const {
    g += decay * w;
    exp_avg += rest1 * (g - exp_avg);
    exp_avg_sq = (beta2 * exp_avg_sq) + (rest2 * g * g);
    w = (kept * w) - (rate * (exp_avg / (std::sqrt(exp_avg_sq) + eps)));
  }

  float rest1;
  float beta2;
  float rest2;
  float eps = 0;
  float kept = 1;
};

struct AdamW : Adam {
  static constexpr std::string_view kName = "adamw";
  explicit AdamW(const Settings& settings) : Adam(settings) {
    decay = 0;
    kept = static_cast<float>(1 - (settings.rate * settings.decay()));
  }
};

// `linear` is the paper's z times the rate, so that the rate may change, and may be 0.
struct Ftrl : Rule {
  static constexpr std::string_view kName = "ftrl";
  static constexpr OptimizerLayout kLayout{.slots = 2};

  explicit Ftrl(const Settings& settings)
      : Rule(settings),
        threshold(rate * settings["l1"]),
        base(std::max(settings["beta"] + (2 * rate * settings["l2"]), kTiny)) {}

  CLEAVE_HOST_DEVICE void operator()(float g, float& w, float& accumulator, float& linear) const {
    g += decay * w;
    const float old_root = std::sqrt(accumulator);
    accumulator += g * g;
    const float root = std::sqrt(accumulator);
    const float z = linear + ((rate * g) - ((root - old_root) * w));
    const float at_least = z < -threshold ? -threshold : z;
    const float absorbed = at_least > threshold ? threshold : at_least;
    linear = z;
    w = (absorbed - z) / (root + base);
  }

  float threshold;
  float base;
};

template <typename R>
CLEAVE_HOST_DEVICE void update_row(const R rule, const float* __restrict g, float* __restrict w,
                                   float* __restrict first, float* __restrict second,
                                   int64_t width) {
  if constexpr (R::kLayout.slot_per_row) {
    rule.update_row(g, w, *first, width);
  } else {
    for (int64_t i = 0; i < width; ++i) {
      if constexpr (R::kLayout.slots == 0) rule(g[i], w[i]);
      if constexpr (R::kLayout.slots == 1) rule(g[i], w[i], first[i]);
      if constexpr (R::kLayout.slots == 2) rule(g[i], w[i], first[i], second[i]);
    }
  }
}

// Whether the rows that a sparse gradient lacks can be left out.
template <typename R>
bool changes_listed_rows_only(const Settings& settings) {
  return (R::kZeroChangesNothing && settings.decay() == 0) || settings.attrs->flag("lazy");
}

using All = std::tuple<Sgd, Momentum, Adagrad, RowWiseAdagrad, RmsProp, Adam, AdamW, Ftrl, Replace>;

}  // namespace cleave::rules
