#include "engine/endpoint/follower.h"

#include <condition_variable>
#include <mutex>

#include "framework/base/interrupt.h"
#include "framework/base/log.h"

namespace cleave::endpoint {
namespace {

// False if it was stopped.
bool pause_for(Clock::duration time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  // The system clock, since ThreadSanitizer does not know the wait that the steady one takes.
  std::condition_variable_any().wait_until(lock, stop, std::chrono::system_clock::now() + time,
                                           [] { return false; });
  return !stop.stop_requested();
}

void follow(Predictor& predictor, Metrics& metrics, Clock::duration between,
            const std::stop_token& stop) {
  const InterruptOnStop interrupt(stop);  // or a store that is down would hold up the end
  std::string told;                       // the failure that is in the log
  for (Clock::duration pause = between; pause_for(pause, stop);) {
    const Clock::time_point start = Clock::now();
    const int64_t before = predictor.step();
    try {
      const int64_t step = predictor.refresh();
      if (step != before) metrics.count_refresh();
      if (!std::exchange(told, {}).empty()) {
        log_line(LogLevel::kInfo, fmt::format("the server follows again, at step {}", step));
      }
      pause = between;
    } catch (const std::exception& error) {
      if (stop.stop_requested()) return;
      metrics.count_failed_refresh();
      if (std::exchange(told, error.what()) != error.what()) {
        log_line(LogLevel::kWarning,
                 fmt::format("the server stays at step {}: {}", before, error.what()));
      }
      // To read a large damaged save again and again must not take a core from the requests.
      pause = std::max(between, 4 * (Clock::now() - start));
    }
  }
}

}  // namespace

std::jthread follow_saves(Predictor& predictor, Metrics& metrics, double seconds_between) {
  if (seconds_between == 0) return {};
  return std::jthread([&predictor, &metrics, seconds_between](const std::stop_token& stop) {
    follow(predictor, metrics, duration_of(seconds_between), stop);
  });
}

}  // namespace cleave::endpoint
