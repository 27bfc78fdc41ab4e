#include "rpc/transport/health.h"

#include "rpc/transport/health.pb.h"

namespace cleave::health {

grpc::Status check(const grpc::ByteBuffer& request, grpc::ByteBuffer& response) {
  grpc::Slice bytes;
  Request asked;
  if (!request.DumpToSingleSlice(&bytes).ok() ||
      !asked.ParseFromArray(bytes.begin(), static_cast<int>(bytes.size()))) {
    return {grpc::StatusCode::INVALID_ARGUMENT, "this is no HealthCheckRequest"};
  }
  if (!asked.service().empty() && asked.service() != "cleave.Pserver") {
    return {grpc::StatusCode::NOT_FOUND, "the only service is cleave.Pserver"};
  }
  Response answer;
  answer.set_status(Response::SERVING);
  const grpc::Slice slice(answer.SerializeAsString());
  response = grpc::ByteBuffer(&slice, 1);
  return grpc::Status::OK;
}

}  // namespace cleave::health
