#pragma once

#include <atomic>
#include <string>
#include <string_view>
#include <vector>

#include "engine/endpoint/metrics.h"
#include "engine/endpoint/replies.h"
#include "engine/endpoint/workers.h"
#include "engine/model_server.h"
#include "engine/predictor.h"

namespace cleave::endpoint {

// What a stopping server gives the requests under way.
inline constexpr std::chrono::seconds kTimeToFinish(10);

// What HTTP and gRPC have in common. All calls are thread-safe, and the checks throw a Refusal.
class Service {
 public:
  // The options have their name and threads.
  Service(const std::filesystem::path& run, const ModelServerOptions& settled);

  // The value of a request's Authorization header.
  void check_token(std::string_view authorization) const;
  void check_live() const;
  void check_ready() const;
  // A version is a step, and is optional.
  void check_model(std::string_view name, std::string_view version, int64_t step) const;

  [[nodiscard]] Scores predict(const Request& request, Clock::time_point arrived);
  [[nodiscard]] pb::ModelMetadata describe(std::string_view name, std::string_view version) const;

  const ModelServerOptions options;
  const RequestLimits limits{options.max_bytes, options.max_rows};
  Predictor predictor;
  const data::RowFormat& format = predictor.row_format();
  const std::vector<data::Column> labels = format.schema().labels();
  Metrics metrics;
  std::atomic<bool> is_stopping = false;
  Workers workers{options.threads.value(), options.max_requests};
};

}  // namespace cleave::endpoint
