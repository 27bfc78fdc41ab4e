#include <algorithm>
#include <cmath>
#include <limits>

#include "framework/base/error.h"
#include "framework/base/simd.h"
#include "operators/update/row_norm.h"
#include "operators/update/update.h"
#include "operators/update/updated_rows.h"

namespace cleave {
namespace {

// Added to or put under a divisor, it turns 0 / 0 into 0.
constexpr float kTiny = std::numeric_limits<float>::min();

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
  static constexpr OptimizerLayout kLayout{};
  using Rule::Rule;

  void operator()(float g, float& w) const { w = g; }
};

struct Sgd : Rule {
  static constexpr OptimizerLayout kLayout{};
  static constexpr bool kZeroChangesNothing = true;
  using Rule::Rule;

  void operator()(float g, float& w) const { w -= rate * (g + (decay * w)); }
};

struct Momentum : Rule {
  static constexpr OptimizerLayout kLayout{.slots = 1};

  explicit Momentum(const Settings& settings)
      : Rule(settings),
        momentum(settings["momentum"]),
        of_gradient(settings.attrs->flag("nesterov") ? 1 : 0),
        of_buffer(of_gradient == 1 ? momentum : 1) {}

  void operator()(float g, float& w, float& buffer) const {
    g += decay * w;
    buffer = (momentum * buffer) + g;
    w -= rate * ((of_gradient * g) + (of_buffer * buffer));
  }

  float momentum;
  float of_gradient;
  float of_buffer;
};

struct Adagrad : Rule {
  static constexpr OptimizerLayout kLayout{.slots = 1};
  static constexpr bool kZeroChangesNothing = true;

  explicit Adagrad(const Settings& settings) : Rule(settings), eps(settings.eps()) {}

  void operator()(float g, float& w, float& sum) const {
    g += decay * w;
    sum += g * g;
    w -= rate * (g / (std::sqrt(sum) + eps));
  }

  float eps;
};

struct RowWiseAdagrad : Adagrad {
  static constexpr OptimizerLayout kLayout{.slots = 1, .slot_per_row = true};
  using Adagrad::Adagrad;

  void update_row(const float* __restrict g, float* __restrict w, float& sum, int64_t width) const {
    const auto decayed = [&](int64_t i) { return g[i] + (decay * w[i]); };
    sum += static_cast<float>(row_sum_of_squares(width, decayed) / static_cast<double>(width));
    const float divisor = std::sqrt(sum) + eps;
    for (int64_t i = 0; i < width; ++i) w[i] -= rate * (decayed(i) / divisor);
  }
};

struct RmsProp : Rule {
  static constexpr OptimizerLayout kLayout{.slots = 1};

  explicit RmsProp(const Settings& settings)
      : Rule(settings),
        alpha(settings["alpha"]),
        rest(static_cast<float>(1 - settings.exact("alpha"))),
        eps(settings.eps()) {}

  void operator()(float g, float& w, float& square_avg) const {
    g += decay * w;
    square_avg = (alpha * square_avg) + (rest * g * g);
    w -= rate * (g / (std::sqrt(square_avg) + eps));
  }

  float alpha;
  float rest;
  float eps;
};

struct Adam : Rule {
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

  void operator()(float g, float& w, float& exp_avg, float& exp_avg_sq) const {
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
  explicit AdamW(const Settings& settings) : Adam(settings) {
    decay = 0;
    kept = static_cast<float>(1 - (settings.rate * settings.decay()));
  }
};

// `linear` is the paper's z times the rate, so that the rate may change, and may be 0.
struct Ftrl : Rule {
  static constexpr OptimizerLayout kLayout{.slots = 2};

  explicit Ftrl(const Settings& settings)
      : Rule(settings),
        threshold(rate * settings["l1"]),
        base(std::max(settings["beta"] + (2 * rate * settings["l2"]), kTiny)) {}

  void operator()(float g, float& w, float& accumulator, float& linear) const {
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
void update_row(const R rule, const float* __restrict g, float* __restrict w,
                float* __restrict first, float* __restrict second, int64_t width) {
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

template <typename R>
void run_optimizer(KernelContext& op) {
  Settings settings{
      .attrs = &op.attrs(),
      .rate = op.input(2).data.item<float>() * op.attrs().get_or("rate_multiplier", 1.0),
      .table = op.input_var(0).is_table()};
  if (settings.rate < 0 || !std::isfinite(static_cast<float>(settings.rate))) {
    fail("the learning rate must be a finite number of 0 or more, got {}", settings.rate);
  }
  Tensor& count = op.output(op.outputs() - 1).data;
  if constexpr (R::kLayout.counts_steps) {
    const auto done = count.item<int64_t>();
    if (done < 0 || done == std::numeric_limits<int64_t>::max()) {
      fail("the number of updates so far cannot be {}", done);
    }
    settings.step = done + 1;
  }
  auto& rows = op.scratch<UpdatedRows>();
  rows.find(op, R::kLayout,
            (R::kZeroChangesNothing && settings.decay() == 0) || op.attrs().flag("lazy"));
  if constexpr (R::kLayout.counts_steps) count.write<int64_t>()[0] = settings.step;
  vectorized([&rows, rule = R(settings)] {
    rows.for_each<R::kLayout.slots>([rule](auto... row) { update_row(rule, row...); });
  });
}

template <typename R>
constexpr OpDef optimizer(std::string_view name) {
  constexpr int kInputs = 3 + R::kLayout.slots + (R::kLayout.counts_steps ? 1 : 0);
  return {
      .name = name,
      .min_inputs = kInputs,
      .max_inputs = kInputs,
      .traits = kRowWise,
      .infer =
          [](ShapeContext& op) {
            infer_optimizer(op, R::kLayout);
            std::ignore = R(Settings{.attrs = &op.attrs()});  // throws if a setting is missing
          },
      .kernel = run_optimizer<R>,
  };
}

constexpr std::array kOptimizers{
    optimizer<Sgd>("sgd"),         optimizer<Momentum>("momentum"),
    optimizer<Adagrad>("adagrad"), optimizer<RowWiseAdagrad>("row_wise_adagrad"),
    optimizer<RmsProp>("rmsprop"), optimizer<Adam>("adam"),
    optimizer<AdamW>("adamw"),     optimizer<Ftrl>("ftrl"),
    optimizer<Replace>("replace"),
};

}  // namespace

void add_optimizer_ops(OpRegistry& registry) {
  for (const OpDef& def : kOptimizers) registry.add(std::array{&def});
}

}  // namespace cleave
