#include "engine/model_server.h"

#include "engine/cluster.h"
#include "engine/endpoint/follower.h"
#include "engine/endpoint/grpc_listener.h"
#include "engine/endpoint/http_listener.h"
#include "engine/job/environment.h"
#include "framework/base/log.h"
#include "framework/base/thread_pool.h"
#include "rpc/transport/address.h"

namespace cleave {
namespace {

template <typename T>
void check_option(const char* name, T value, T least, T most) {
  if (value >= least && value <= most) return;
  fail("{} must be from {} to {}, not {}", name, least, most, value);
}

// With the defaults filled in.
ModelServerOptions settled(ModelServerOptions options, const std::filesystem::path& run) {
  constexpr double kMostSeconds = 1e6;
  if (options.token.empty()) options.token = environment::variable("CLEAVE_SERVE_TOKEN");
  if (options.name.empty()) {
    options.name = (absolute(run) / "").lexically_normal().parent_path().filename();
  }
  if (!options.threads) options.threads = Cluster().default_threads();
  check_option("threads", *options.threads, 1, ThreadPool::kMostThreads);
  check_option("refresh_seconds", options.refresh_seconds, 0.0, kMostSeconds);
  check_option<int64_t>("max_bytes", options.max_bytes, 1, int64_t{1} << 30U);
  check_option<int64_t>("max_rows", options.max_rows, 1, INT32_MAX);
  check_option("max_requests", options.max_requests, 1, INT32_MAX);
  check_option("max_connections", options.max_connections, 1, INT32_MAX);
  check_option("timeout_seconds", options.timeout_seconds, 1e-3, kMostSeconds);
  return options;
}

// It is not the job's token, since clients hold it and send it as it is.
void check_token_for(const Address& address, const std::string& token) {
  constexpr size_t kShortest = 16;
  if (address.is_loopback() || token.size() >= kShortest) return;
  fail(
      "{} is beyond loopback, so requests need a token of {} characters or more. Set "
      "CLEAVE_SERVE_TOKEN, such as to what `openssl rand -hex 16` prints",
      address.text(), kShortest);
}

}  // namespace

// They end from last to first.
struct ModelServer::Parts {
  Parts(const std::filesystem::path& run, const ModelServerOptions& options, Socket listening)
      : service(run, options), http(std::move(listening), service, [this](Socket connection) {
          grpc.take(std::move(connection));
        }) {}

  endpoint::Service service;
  std::jthread follower =
      endpoint::follow_saves(service.predictor, service.metrics, service.options.refresh_seconds);
  endpoint::GrpcListener grpc{service};
  endpoint::HttpListener http;
};

ModelServer::ModelServer(const std::filesystem::path& run, const ModelServerOptions& options) {
  const ModelServerOptions all = settled(options, run);
  const Address wanted = Address::parse(all.listen).for_listening().resolved();
  check_token_for(wanted, all.token);
  // Before the model is loaded, which can take long.
  auto [listening, bound] = wanted.listen();
  address_ = bound.text();
  parts_ = std::make_unique<Parts>(run, all, std::move(listening));
  log_line(LogLevel::kInfo,
           fmt::format("the server has step {} of {} at http://{}/predict{}",
                       parts_->service.predictor.step(), run.native(), address_,
                       bound.is_loopback() ? "" : ", with a token and without TLS"));
}

ModelServer::~ModelServer() { stop(); }

void ModelServer::stop() {
  if (parts_) parts_->service.is_stopping = true;
  parts_.reset();
}

}  // namespace cleave
