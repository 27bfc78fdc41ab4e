#include "rpc/transport/grpc_security.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/tls_credentials_options.h>

#include <array>

#include "framework/base/error.h"

namespace cleave {
namespace {

// Metadata of a dialler that has checked the listener's certificate against an authority.
constexpr const char* kVerifiedKey = "cleave-verified";
constexpr grpc::StatusCode kWantsTls = grpc::StatusCode::FAILED_PRECONDITION;

std::string property(const std::shared_ptr<const grpc::AuthContext>& peer, const char* name) {
  const auto values = peer ? peer->FindPropertyValues(name) : std::vector<grpc::string_ref>();
  return values.empty() ? "" : std::string(values[0].begin(), values[0].end());
}

bool has_tls(const grpc::GenericServerContext& call) {
  return property(call.auth_context(), GRPC_TRANSPORT_SECURITY_TYPE_PROPERTY_NAME) ==
         GRPC_SSL_TRANSPORT_SECURITY_TYPE;
}

}  // namespace

GrpcSecurity::GrpcSecurity(const NetworkOptions& options)
    : encrypt_(options.encrypt),
      has_given_identity_(!options.certificate.empty()),
      identity_{options.certificate, options.key},
      authority_(options.authority) {
  if (has_given_identity_) check_identity(identity_);
  if (!authority_.empty()) std::ignore = fingerprint_of(authority_, "the TLS authority");
}

const Identity& GrpcSecurity::identity() {
  if (identity_.certificate.empty()) identity_ = draw_identity();
  return identity_;
}

std::shared_ptr<grpc::ServerCredentials> GrpcSecurity::tls_for_listening() {
  // A peer with no certificate gets as far as `admit`, which can tell it what it lacks.
  grpc::SslServerCredentialsOptions tls(has_given_identity_ && !authority_.empty()
                                            ? GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY
                                            : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
  tls.pem_root_certs = authority_;
  tls.pem_key_cert_pairs.push_back({identity().key, identity().certificate});
  fingerprint_ = fingerprint_of(identity().certificate, "the TLS certificate");
  return grpc::SslServerCredentials(tls);
}

grpc::Status GrpcSecurity::admit(const grpc::GenericServerContext& call, bool on_loopback) const {
  const bool mutual = !authority_.empty();
  if (has_given_identity_ &&
      (!has_tls(call) || !call.client_metadata().contains(kVerifiedKey) ||
       (mutual && property(call.auth_context(), GRPC_X509_PEM_CERT_PROPERTY_NAME).empty()))) {
    return {grpc::StatusCode::UNAUTHENTICATED,
            fmt::format(
                "is set up with certificates, so no pserver answers a process without {}",
                mutual ? "CLEAVE_TLS_CA, CLEAVE_TLS_CERT and CLEAVE_TLS_KEY" : "CLEAVE_TLS_CA")};
  }
  if (!has_tls(call) && encrypt_.value_or(!on_loopback)) return {kWantsTls, "it asks for TLS"};
  return grpc::Status::OK;
}

std::string GrpcSecurity::binding_of(const grpc::GenericServerContext& call) const {
  return has_tls(call) ? fingerprint_ : "";
}

bool GrpcSecurity::dials_with_tls(const std::string& address, bool on_loopback) const {
  return verifies() || encrypt_.value_or(!on_loopback || want_tls_.contains(address));
}

std::shared_ptr<grpc::ChannelCredentials> GrpcSecurity::tls_for_dialling(
    const std::string& address, grpc::ChannelArguments& channel, grpc::ClientContext& call) {
  namespace experimental = grpc::experimental;
  // gRPC's server logs an error for each name that its certificate lacks.
  channel.SetString(GRPC_ARG_DEFAULT_AUTHORITY, verifies() ? address : kNameInDrawnCertificates);
  if (verifies()) {
    call.AddMetadata(kVerifiedKey, "1");
    const Identity shown = has_given_identity_ ? identity_ : Identity();
    return grpc::SslCredentials({authority_, shown.key, shown.certificate});
  }
  experimental::TlsChannelCredentialsOptions tls;
  // With no root at all, gRPC reads the system's, and fails on a host that has none.
  tls.set_certificate_provider(
      std::make_shared<experimental::StaticDataCertificateProvider>(identity().certificate));
  tls.watch_root_certs();
  tls.set_verify_server_certs(false);
  tls.set_certificate_verifier(std::make_shared<experimental::NoOpCertificateVerifier>());
  tls.set_check_call_host(false);
  return experimental::TlsCredentials(tls);
}

std::string GrpcSecurity::binding_of(const grpc::ClientContext& call) {
  return fingerprint_of(property(call.auth_context(), GRPC_X509_PEM_CERT_PROPERTY_NAME),
                        "has a TLS certificate that");
}

std::string GrpcSecurity::refusal_in(const std::string& address, const grpc::Status& end) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kRefusals{{
      {"certificate verify failed",
       "does not use TLS certificates (see CLEAVE_TLS_CERT), or has one that has expired or that "
       "CLEAVE_TLS_CA does not vouch for"},
      {"is not in peer certificate", "has a TLS certificate that is not made out to that host"},
      {"wrong version number", "does not use TLS, so it is no pserver of this version of Cleave"},
  }};
  if (end.error_code() == grpc::StatusCode::UNAUTHENTICATED) return end.error_message();
  if (end.error_code() == kWantsTls) {
    want_tls_.insert(address);
    if (!encrypt_.value_or(true)) {
      return "encrypts, and this process does not: set CLEAVE_ENCRYPT=0 for all processes of the "
             "job, or for none";
    }
  }
  for (const auto& [words, refusal] : kRefusals) {
    if (end.error_message().find(words) != std::string::npos) return std::string(refusal);
  }
  return {};
}

}  // namespace cleave
