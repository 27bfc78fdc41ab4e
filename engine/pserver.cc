#include "engine/pserver.h"

#include "engine/all_ops.h"
#include "engine/job/credentials.h"
#include "engine/job/host_thread.h"
#include "engine/job/listener.h"
#include "framework/base/error.h"
#include "framework/ir/verifier.h"
#include "rpc/protocol/session.h"
#include "rpc/transport/address.h"
#include "rpc/transport/real_network.h"

namespace cleave {

void serve(const ServeOptions& options, const Cluster& cluster) {
  cluster.check();
  HostOptions host{.index = options.index,
                   .pservers = options.pservers,
                   .rendezvous = options.rendezvous,
                   .program = options.program,
                   .storage = options.storage,
                   .memory_limit = options.memory_limit};
  if (host.program) {
    verify(*host.program, all_ops());
    host.index = static_cast<int>(host.program->attrs.get<int64_t>("pserver"));
    host.pservers = static_cast<int>(host.program->attrs.get<int64_t>("pservers"));
  }
  if (host.index < 0 || host.index >= host.pservers ||
      std::cmp_greater(host.pservers, kMaxProcesses)) {
    fail("there is no pserver {} of {}", host.index, host.pservers);
  }
  if (!host.rendezvous.empty()) std::ignore = Address::parse(host.rendezvous);
  if (host.storage && !std::filesystem::is_directory(*host.storage)) {
    fail("the storage {} is not a folder", host.storage->native());
  }
  std::unique_ptr<RealNetwork> network = listen_as_pserver(options.listen, cluster, host);
  HostThread thread(std::move(network), std::move(host), cluster.metrics);
  if (options.on_listening) options.on_listening(thread.address());
  if (const std::string failure = thread.wait(); !failure.empty()) throw Error(failure);
}

std::string status(const std::string& address, const Cluster& cluster) {
  constexpr Seconds kPatience = 5;
  cluster.check();
  std::ignore = Address::parse(address);
  return ask_status(*make_grpc_network(grpc_options_of(cluster)), address,
                    std::min(kPatience, cluster.dead_seconds));
}

}  // namespace cleave
