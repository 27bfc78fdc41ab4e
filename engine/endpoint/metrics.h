#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "engine/endpoint/refusal.h"

namespace cleave::endpoint {

using Clock = std::chrono::steady_clock;

inline Clock::duration duration_of(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

enum class Protocol : uint8_t { kHttp, kGrpc };

// What /metrics shows. All calls are thread-safe.
class Metrics {
 public:
  Metrics();
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;
  ~Metrics();

  void count_request(Protocol protocol, Status status);
  // From when its request had arrived.
  void count_prediction(int64_t rows, Clock::time_point start);
  void count_refresh();
  void count_failed_refresh();

  // In Prometheus' text format.
  [[nodiscard]] std::string page(int64_t step, int requests_under_way);

 private:
  struct All;

  std::unique_ptr<All> all_;
};

}  // namespace cleave::endpoint
