#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "engine/serve/served_model.h"

namespace cleave {

struct ModelServerOptions {
  std::string listen = "127.0.0.1:8000";  // port 0 picks a free one
  // What requests must present; by default CLEAVE_SERVE_TOKEN. Only loopback can do without.
  std::string token;
  std::string name;            // in the Open Inference Protocol; by default the folder's
  std::optional<int> threads;  // that compute, each one request; by default one for each core
  PredictorMemory memory;
  double refresh_seconds = 0.05;  // between looks for a new save; with 0 it never looks

  int64_t max_bytes = int64_t{16} << 20U;  // of a request
  int64_t max_rows = 10'000;               // of a request
  int max_requests = 256;                  // that wait or are computed
  int max_connections = 4096;
  double timeout_seconds = 30;  // for a client to send a request, or to take its answer
};

// What `cleave serve` does: it answers requests for the predictions of a run, over HTTP and gRPC on
// one port, and follows the run's saves. It has threads of its own.
class ModelServer {
 public:
  // The folder of `cleave train --out`. Once this returns, the server is ready.
  explicit ModelServer(const std::filesystem::path& run, const ModelServerOptions& options = {});
  ModelServer(const ModelServer&) = delete;
  ModelServer& operator=(const ModelServer&) = delete;
  ~ModelServer();

  // With the port that it got.
  [[nodiscard]] const std::string& address() const { return address_; }
  // Takes no more connections, and returns once the requests under way are answered.
  void stop();

 private:
  struct Parts;

  std::string address_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace cleave
