#include <array>
#include <cmath>
#include <limits>

#include "framework/base/error.h"
#include "framework/base/simd.h"
#include "operators/update/rules.h"
#include "operators/update/update.h"

namespace cleave {
namespace {

template <typename R>
void run_optimizer(KernelContext& op) {
  const rules::Settings settings = rules::settings_of(op, R::kLayout);
  auto& rows = op.scratch<UpdatedRows>();
  rows.find(op, R::kLayout, rules::changes_listed_rows_only<R>(settings));
  if constexpr (R::kLayout.counts_steps) {
    op.output(op.outputs() - 1).data.write<int64_t>()[0] = settings.step;
  }
  vectorized([&rows, rule = R(settings)] {
    rows.for_each<R::kLayout.slots>([rule](auto... row) { rules::update_row(rule, row...); });
  });
}

template <typename R>
constexpr int kInputs = 3 + R::kLayout.slots + (R::kLayout.counts_steps ? 1 : 0);

template <typename R>
constexpr OpDef kOptimizer{
    .name = R::kName,
    .min_inputs = kInputs<R>,
    .max_inputs = kInputs<R>,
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
