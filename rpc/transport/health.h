#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/status.h>

#include <string_view>

// gRPC's standard health service. Its own implementation would add threads that poll the pserver's
// connections.
namespace cleave::health {

inline constexpr std::string_view kService = "/grpc.health.v1.Health/";
inline constexpr std::string_view kCheck = "/grpc.health.v1.Health/Check";

// Fills the response if the status is OK.
grpc::Status check(const grpc::ByteBuffer& request, grpc::ByteBuffer& response);

}  // namespace cleave::health
