#include "engine/endpoint/service.h"

#include <openssl/crypto.h>

namespace cleave::endpoint {
namespace {

int64_t outputs_in_a_row(const Predictor& predictor) {
  return predictor.program().var(kOutputName).type.shape.with_rows(1).elements();
}

}  // namespace

Service::Service(const std::filesystem::path& run, const ModelServerOptions& settled)
    : options(settled), predictor(run, {kOutputName}, 1, settled.memory) {}

void Service::check_token(std::string_view authorization) const {
  const std::string& token = options.token;
  if (token.empty()) return;
  constexpr std::string_view kScheme = "Bearer ";
  if (data::lower_case(authorization.substr(0, kScheme.size())) != "bearer ") {
    refuse(Status::kUnauthorized, "this server needs the header 'Authorization: Bearer TOKEN'");
  }
  const std::string_view given = data::trim(authorization.substr(kScheme.size()));
  if (given.size() != token.size() ||
      CRYPTO_memcmp(std::to_address(given.begin()), token.data(), token.size()) != 0) {
    refuse(Status::kUnauthorized, "the token is wrong");
  }
}

void Service::check_live() const {
  if (!predictor.is_whole()) refuse(Status::kUnavailable, "the server has lost a pserver");
}

void Service::check_ready() const {
  check_live();
  if (is_stopping) refuse(Status::kUnavailable, "the server is stopping");
}

void Service::check_model(std::string_view name, std::string_view version, int64_t step) const {
  if (name != options.name) {
    refuse(Status::kNotFound, "this server has the model '{}', and not {}", options.name,
           data::shown(name));
  }
  if (!version.empty() && version != std::to_string(step)) {
    refuse(Status::kNotFound, "the model's version is its step, which is now {} and not {}", step,
           data::shown(version));
  }
}

Scores Service::predict(const Request& request, Clock::time_point arrived) {
  const ServedModel::Answer answer = predictor.answer(request.batch);
  const Tensor& values = answer.values.at(kOutputName).data;
  metrics.count_prediction(values.rows(), arrived);
  return {values.reshaped({values.rows(), outputs_in_a_row(predictor)}), answer.step};
}

pb::ModelMetadata Service::describe(std::string_view name, std::string_view version) const {
  const int64_t step = predictor.step();
  check_model(name, version, step);
  return model_metadata(options.name, step, format, outputs_in_a_row(predictor));
}

}  // namespace cleave::endpoint
