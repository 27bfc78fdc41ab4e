#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <mutex>

#include "framework/base/error.h"
#include "framework/base/magnitude.h"
#include "framework/base/simd.h"
#include "framework/tables/row_dtype.h"
#include "operators/update/rules.h"
#include "operators/update/update.h"

namespace cleave {
namespace {

// A weight overflows when its square does, since no loss could then be computed.
constexpr float kLargestWeight = 0x1p64F;
constexpr float kLargestValue = std::numeric_limits<float>::max();

// The largest of many values, as magnitude_bits. It is kept for each lane of a vector, since to
// reduce a row to one number would cost as much as to update it.
class Largest {
 public:
  void add(const float* values, int64_t count) {
    for (; count >= kLanes; values += kLanes, count -= kLanes) add_lanes(values, kLanes);
    add_lanes(values, count);
  }
  void add(const Largest& other) { lanes_[0] = std::max(lanes_[0], other.bits()); }
  [[nodiscard]] int32_t bits() const { return std::ranges::max(lanes_); }

 private:
  static constexpr int kLanes = 16;

  void add_lanes(const float* values, int64_t count) {
#pragma GCC unroll 1  // so that it becomes one vector, and not sixteen numbers
    for (int i = 0; i < count; ++i) lanes_[i] = std::max(lanes_[i], magnitude_bits(values[i]));
  }

  std::array<int32_t, kLanes> lanes_{};
};

struct Written {
  Largest weights;
  Largest slots;
};

template <typename R>
void measure_row(Written& written, const float* w, const float* first, const float* second,
                 int64_t width) {
  written.weights.add(w, width);
  if constexpr (R::kLayout.slots > 0) written.slots.add(first, R::kLayout.slot_per_row ? 1 : width);
  if constexpr (R::kLayout.slots > 1) written.slots.add(second, width);
}

void report(const KernelContext& op, const Written& written, float most_weight, double rate) {
  UpdateWatch* watch = op.options().updates;
  if (watch == nullptr) return;
  const int32_t weight = written.weights.bits();
  const int32_t slot = written.slots.bits();
  watch->huge |=
      std::max(weight, slot) >= magnitude_bits(UpdateWatch::kHuge) || rate >= UpdateWatch::kHuge;
  watch->huge |=
      op.input_var(0).is_float16() && (weight >= magnitude_bits(UpdateWatch::kHugeFloat16) ||
                                       rate >= UpdateWatch::kHugeFactorOfFloat16);
  if (!watch->overflow.empty()) return;
  if (weight > magnitude_bits(most_weight) || slot > magnitude_bits(kLargestValue)) {
    watch->overflow = op.input_var(0).whole_name();
  }
}

template <typename R>
void run_optimizer(KernelContext& op) {
  const rules::Settings settings = rules::settings_of(op, R::kLayout);
  auto& rows = op.scratch<UpdatedRows>();
  Written result;
  std::mutex mutex;
  const bool listed_only = rules::changes_listed_rows_only<R>(settings);
  rows.share_out(op, R::kLayout, listed_only, [&, rule = R(settings)](const UpdatedRows::Run& run) {
    vectorized([=, &rows, &result, &mutex] {
      Written written;
      rows.template for_each<R::kLayout>(run, [rule, &written](const float* gradient, auto... row) {
        rules::update_row(rule, gradient, row...);
        measure_row<R>(written, row...);
      });
      const std::scoped_lock lock(mutex);
      result.weights.add(written.weights);
      result.slots.add(written.slots);
    });
  });
  if constexpr (R::kLayout.counts_steps) {
    op.output(op.outputs() - 1).data.write<int64_t>()[0] = settings.step;
  }
  const float most = std::is_same_v<R, rules::Replace> ? kLargestValue : kLargestWeight;
  report(op, result, std::min(most, largest_of(dtype_of_rows(op.input_var(0)))), settings.rate);
}

template <typename R>
constexpr int kInputs = 3 + R::kLayout.slots + (R::kLayout.counts_steps ? 1 : 0);

template <typename R>
constexpr OpDef kOptimizer{
    .name = R::kName,
    .min_inputs = kInputs<R>,
    .traits = kRowWise,
    .infer =
        [](ShapeContext& op) {
          infer_optimizer(op, R::kLayout);
          std::ignore = R(rules::Settings{.attrs = &op.attrs()});  // throws if a setting is missing
        },
    .kernel = run_optimizer<R>,
};

template <typename... R>
constexpr auto optimizers(std::type_identity<std::tuple<R...>> /*rules*/) {
  return std::array{&kOptimizer<R>...};
}

}  // namespace

rules::Settings rules::settings_of(const KernelContext& op, const OptimizerLayout& layout) {
  Settings settings{
      .attrs = &op.attrs(),
      .rate = op.input(2).data.item<float>() * op.attrs().get_or("rate_multiplier", 1.0),
      .table = op.input_var(0).is_table()};
  if (settings.rate < 0 || !std::isfinite(static_cast<float>(settings.rate))) {
    fail("the learning rate must be a finite number of 0 or more, got {}", settings.rate);
  }
  if (layout.counts_steps) {
    const auto done = op.input(op.inputs() - 1).data.item<int64_t>();
    if (done < 0 || done == std::numeric_limits<int64_t>::max()) {
      fail("the number of updates so far cannot be {}", done);
    }
    settings.step = done + 1;
  }
  return settings;
}

void add_optimizer_ops(OpRegistry& registry) {
  registry.add(optimizers(std::type_identity<rules::All>()));
}

}  // namespace cleave
