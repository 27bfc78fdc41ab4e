#pragma once

#include <grpcpp/grpcpp.h>

#include <memory>
#include <set>
#include <string>

#include "rpc/transport/certificate.h"
#include "rpc/transport/network_options.h"

namespace cleave {

// Which of a process's connections have TLS, and with which certificates. Without given ones, a
// listener draws its own and a dialler takes any: the proof of the token then vouches for it.
class GrpcSecurity {
 public:
  // Throws if a given certificate or key cannot be used.
  explicit GrpcSecurity(const NetworkOptions& options);

  std::shared_ptr<grpc::ServerCredentials> tls_for_listening();
  // OK, or why the call cannot be a link.
  [[nodiscard]] grpc::Status admit(const grpc::GenericServerContext& call, bool on_loopback) const;
  [[nodiscard]] std::string binding_of(const grpc::GenericServerContext& call) const;

  [[nodiscard]] bool dials_with_tls(const std::string& address, bool on_loopback) const;
  std::shared_ptr<grpc::ChannelCredentials> tls_for_dialling(const std::string& address,
                                                             grpc::ChannelArguments& channel,
                                                             grpc::ClientContext& call);
  // Of a call with TLS, once the listener has answered.
  static std::string binding_of(const grpc::ClientContext& call);
  // Why no later try at that address would fare better than a call that ended so; or else empty.
  std::string refusal_in(const std::string& address, const grpc::Status& end);

 private:
  [[nodiscard]] bool verifies() const { return has_given_identity_ || !authority_.empty(); }
  const Identity& identity();

  std::optional<bool> encrypt_;
  bool has_given_identity_;
  Identity identity_;
  std::string authority_;
  std::string fingerprint_;
  std::set<std::string> want_tls_;  // addresses that have said so
};

}  // namespace cleave
