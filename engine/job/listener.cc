#include "engine/job/listener.h"

#include <chrono>
#include <thread>

#include "engine/job/credentials.h"
#include "framework/base/error.h"
#include "framework/runtime/interrupt.h"
#include "rpc/transport/address.h"

namespace cleave {
namespace {

// On Kubernetes a host's name exists only once its process has been placed.
Address await_rendezvous(const PserverOptions& options) {
  constexpr std::chrono::duration<Seconds> kPause(5 * kTick);
  const Address address = Address::parse(options.rendezvous);
  const auto began = std::chrono::steady_clock::now();
  for (Seconds report_at = 0;; std::this_thread::sleep_for(kPause)) {
    try {
      std::ignore = address.resolved();
      return address;
    } catch (const Error& error) {
      const std::chrono::duration<Seconds> waited = std::chrono::steady_clock::now() - began;
      if (waited.count() >= options.limits.timeout) {
        fail("pserver {} gave up on the rendezvous after {:g} s: {}", options.index,
             options.limits.timeout, error.what());
      }
      if (waited.count() >= report_at) {
        report_at = waited.count() + options.limits.stall;
        log_line(LogLevel::kWarning,
                 fmt::format("pserver {} has waited {:.0f} s for the rendezvous: {}", options.index,
                             waited.count(), error.what()));
      }
    }
    check_interrupt();
  }
}

std::string own_host(const PserverOptions& options) {
  const Address rendezvous = await_rendezvous(options);
  return rendezvous.is_own_name_on_loopback() ? rendezvous.host : rendezvous.own_host_towards();
}

Address choose_address(const std::string& listen, const PserverOptions& options) {
  if (!listen.empty()) return Address::parse(listen);
  if (options.rendezvous.empty()) return {"127.0.0.1", 0};
  return options.is_coordinator() ? await_rendezvous(options) : Address{own_host(options), 0};
}

void announce(const std::string& pserver, const GrpcOptions& grpc) {
  constexpr size_t kShortestSafeToken = 16;
  log_line(LogLevel::kInfo,
           fmt::format(
               "{} listens beyond loopback {}", pserver,
               grpc.encrypt.value_or(true) ? "with TLS" : "without TLS, as CLEAVE_ENCRYPT=0 asks"));
  for (const std::string& token : {grpc.token, grpc.second_token}) {
    if (token.empty() || token.size() >= kShortestSafeToken) continue;
    log_line(LogLevel::kWarning,
             fmt::format("warning: {} has a token of under {} characters, which others could "
                         "guess; unset CLEAVE_TOKEN, or draw one with `openssl rand -hex 16`",
                         pserver, kShortestSafeToken));
  }
}

}  // namespace

std::unique_ptr<RealNetwork> listen_as_pserver(const std::string& listen, const Cluster& cluster,
                                               PserverOptions& options) {
  options.limits = limits_of(cluster);
  // A name stays a name, since a certificate may be made out to it.
  Address known_as = choose_address(listen, options);
  GrpcOptions grpc =
      grpc_options_of_pserver(cluster, options.is_coordinator() && !options.rendezvous.empty());
  grpc.listen = known_as.for_listening().text();
  std::unique_ptr<RealNetwork> network = make_grpc_network(grpc);
  const Address bound = Address::parse(network->address());
  known_as.port = bound.port;
  if (known_as.is_wildcard() && !options.rendezvous.empty()) {
    known_as.host =
        options.is_coordinator() ? Address::parse(options.rendezvous).host : own_host(options);
  }
  options.address = known_as.text();
  if (options.is_coordinator()) options.rendezvous.clear();
  if (!bound.is_loopback()) announce(options.name(options.knows_place()), grpc);
  return network;
}

}  // namespace cleave
