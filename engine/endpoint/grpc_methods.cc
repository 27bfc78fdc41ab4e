#include "engine/endpoint/grpc_methods.h"

#include "rpc/transport/health.pb.h"

namespace cleave::endpoint {
namespace {

GrpcMethod replying(const google::protobuf::MessageLite& reply) {
  return {.answer = [bytes = reply.SerializeAsString()](std::string_view,
                                                        Clock::time_point) { return bytes; },
          .needs_message = false};
}

pb::Truth truth_of(bool holds) {
  pb::Truth truth;
  truth.set_holds(holds);
  return truth;
}

pb::ModelName model_name_in(std::string_view message) {
  pb::ModelName model;
  if (!model.ParseFromString(std::string(message))) data::reject("the message names no model");
  return model;
}

std::string infer_by_message(Service& service, std::string_view message,
                             Clock::time_point arrived) {
  const Request request = parse_infer_message(message, service.format, service.limits);
  const Scores scores = service.predict(request, arrived);
  service.check_model(request.model, request.version, scores.step);
  return infer_message_reply(scores, request);
}

}  // namespace

GrpcMethod find_method(Service& service, std::string_view name, std::string_view authorization) {
  if (name == "/grpc.health.v1.Health/Check") {
    service.check_ready();
    health::Response reply;
    reply.set_status(health::Response::SERVING);
    return replying(reply);
  }
  constexpr std::string_view kService = "/inference.GRPCInferenceService/";
  if (!name.starts_with(kService)) return {};
  name.remove_prefix(kService.size());
  if (name == "ServerLive") return replying(truth_of(service.predictor.is_whole()));
  if (name == "ServerReady")
    return replying(truth_of(!service.is_stopping && service.predictor.is_whole()));
  service.check_token(authorization);
  if (name == "ModelInfer") return {std::bind_front(infer_by_message, std::ref(service)), true};
  if (name == "ServerMetadata") return replying(server_metadata());
  if (name == "ModelMetadata") {
    return {[&service](std::string_view message, Clock::time_point) {
      const pb::ModelName model = model_name_in(message);
      return service.describe(model.name(), model.version()).SerializeAsString();
    }};
  }
  if (name == "ModelReady") {
    return {[&service](std::string_view message, Clock::time_point) {
      const pb::ModelName model = model_name_in(message);
      service.check_model(model.name(), model.version(), service.predictor.step());
      return truth_of(!service.is_stopping).SerializeAsString();
    }};
  }
  return {};
}

}  // namespace cleave::endpoint
