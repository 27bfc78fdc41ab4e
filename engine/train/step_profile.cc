#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "engine/train/trainer_state.h"
#include "framework/base/host.h"
#include "framework/runtime/profile.h"
#include "operators/math/peak.h"

namespace cleave {

StepProfile run_profiled(TrainerState& state, const std::function<void()>& train) {
  if (state.workers.device(0) != nullptr) {
    fail("profile times the CPU's ops, and a GPU runs its own later: use CLEAVE_TRACE or Nsight");
  }
  Profile profile;
  const int64_t steps_before = state.stats.steps;
  const double waited_before = state.times.waiting;
  const Profile::Clock::time_point start = Profile::Clock::now();
  {
    state.times.profile = &profile;
    const absl::Cleanup end = [&] { state.times.profile = nullptr; };
    train();
  }
  const std::chrono::duration<double> all = Profile::Clock::now() - start;
  const int64_t steps = state.stats.steps - steps_before;
  if (steps == 0) fail("there is no batch to profile");

  const auto per_step = [&](double total) { return total / static_cast<double>(steps); };
  const math::Peak core = math::measure_peak();
  const int threads = state.workers.pool()->threads();
  const int cores = std::min(threads, usable_cores());
  StepProfile result{.steps = steps,
                     .threads = threads,
                     .seconds = per_step(all.count()),
                     .pserver_seconds = per_step(state.times.waiting - waited_before),
                     .peak_flops = core.flops * cores,
                     .peak_bytes = core.bytes * cores};
  for (const OpCost& cost : profile.costs()) {
    const double least =
        cost.flops > 0 ? cost.flops / result.peak_flops : cost.bytes / result.peak_bytes;
    result.ops.push_back({cost.op, cost.output, per_step(cost.seconds), cost.flops > 0,
                          cost.seconds > 0 ? least / cost.seconds : 0});
  }
  return result;
}

}  // namespace cleave
