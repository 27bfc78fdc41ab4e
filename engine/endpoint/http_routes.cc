#include "engine/endpoint/http_routes.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <charconv>

namespace cleave::endpoint {
namespace {

// A path's part, with each %XX as its byte.
std::string decoded(std::string_view part) {
  std::string text;
  for (size_t i = 0; i < part.size(); ++i) {
    unsigned char byte = 0;
    const bool is_escape =
        part[i] == '%' && i + 2 < part.size() &&
        std::from_chars(&part[i + 1], &part[i + 2] + 1, byte, 16).ptr == &part[i + 2] + 1;
    text += is_escape ? static_cast<char>(byte) : part[i];
    if (is_escape) i += 2;
  }
  return text;
}

// /v2/models/NAME[/versions/VERSION][/ACTION]
struct ModelPath {
  std::string name;
  std::string version;
  std::string action;
};

std::optional<ModelPath> model_path_of(std::string_view path) {
  constexpr std::string_view kModels = "/v2/models/";
  if (!path.starts_with(kModels)) return std::nullopt;
  const Names parts = absl::StrSplit(std::string(path.substr(kModels.size())), '/');
  const bool has_version = parts.size() > 2 && parts[1] == "versions";
  const size_t action = has_version ? 3 : 1;
  if (parts.size() > action + 1) return std::nullopt;
  return ModelPath{decoded(parts[0]), has_version ? parts[2] : "",
                   parts.size() > action ? parts[action] : ""};
}

HttpRoute to_get(const HttpHead& head, HttpReply reply) {
  if (head.method != "GET" && head.method != "HEAD") {
    refuse(Status::kWrongMethod, "{} takes GET", data::shown(head.target));
  }
  return {[reply = std::move(reply)](std::string_view, Clock::time_point) { return reply; }};
}

HttpRoute to_post(const HttpHead& head, decltype(HttpRoute::answer) answer) {
  if (head.method != "POST")
    refuse(Status::kWrongMethod, "{} takes POST", data::shown(head.target));
  if (!head.content_encoding.empty() && head.content_encoding != "identity") {
    refuse(Status::kCompressed, "a request cannot be compressed");
  }
  return {std::move(answer), true};
}

HttpRoute plain_route(Service& service, const HttpHead& head) {
  return to_post(head, [&service](std::string_view body, Clock::time_point arrived) {
    const Request request = parse_plain(body, service.format, service.limits);
    return HttpReply{plain_reply(service.predict(request, arrived), service.labels,
                                 request.wants_probabilities)};
  });
}

HttpRoute infer_route(Service& service, const HttpHead& head, const ModelPath& model) {
  service.check_model(model.name, "", 0);
  std::optional<size_t> json_bytes;
  if (!head.json_bytes.empty() &&
      !absl::SimpleAtoi(std::string(head.json_bytes), &json_bytes.emplace())) {
    refuse(Status::kBadRequest, "{} must be a whole number", kJsonBytesHeader);
  }
  return to_post(head, [=, &service](std::string_view body, Clock::time_point arrived) {
    Request request = parse_infer_json(body, json_bytes, service.format, service.limits);
    request.model = model.name;
    const Scores scores = service.predict(request, arrived);
    service.check_model(model.name, model.version, scores.step);
    HttpReply reply{infer_json_reply(scores, request)};
    if (request.wants_binary) {
      reply.content_type = "application/octet-stream";
      reply.json_bytes = reply.body.size();
      reply.body += bytes_of(scores);
    }
    return reply;
  });
}

}  // namespace

HttpRoute find_route(Service& service, const HttpHead& head) {
  const std::string_view path = head.target.substr(0, head.target.find('?'));
  // Probes and scrapers have no token, and learn no id and no value.
  if (path == "/v2/health/live") {
    service.check_live();
    return to_get(head, {"{\"live\":true}\n"});
  }
  if (path == "/v2/health/ready") {
    service.check_ready();
    return to_get(head, {"{\"ready\":true}\n"});
  }
  if (path == "/metrics") {
    return to_get(head,
                  {service.metrics.page(service.predictor.step(), service.workers.under_way()),
                   Status::kOk, "text/plain; version=0.0.4; charset=utf-8"});
  }
  service.check_token(head.authorization);
  if (path == "/predict") return plain_route(service, head);
  if (path == "/v2" || path == "/v2/") return to_get(head, {to_json(server_metadata())});
  const std::optional<ModelPath> model = model_path_of(path);
  if (model && model->action == "infer") return infer_route(service, head, *model);
  if (model && model->action.empty()) {
    return to_get(head, {to_json(service.describe(model->name, model->version))});
  }
  if (model && model->action == "ready") {
    service.check_model(model->name, model->version, service.predictor.step());
    service.check_ready();
    return to_get(head, {fmt::format(R"({{"name":{},"ready":true}})", json_string(model->name))});
  }
  refuse(Status::kNotFound, "there is nothing at {}; POST to /predict or /v2/models/{}/infer",
         data::shown(path), service.options.name);
}

HttpReply reply_of(const Refusal& refusal) {
  return {fmt::format("{{\"error\":{}}}\n", json_string(refusal.what())), refusal.status};
}

}  // namespace cleave::endpoint
