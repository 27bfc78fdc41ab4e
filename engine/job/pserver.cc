#include "engine/pserver.h"

#include "engine/build/all_ops.h"
#include "engine/job/cores.h"
#include "engine/job/environment.h"
#include "engine/job/networks.h"
#include "engine/job/pserver_thread.h"
#include "framework/base/error.h"
#include "framework/base/file.h"
#include "framework/base/thread_pool.h"
#include "framework/ir/verifier.h"
#include "rpc/client/session.h"
#include "rpc/server/block_runner.h"
#include "rpc/transport/address.h"
#include "rpc/transport/real_network.h"

namespace cleave {

void serve(const ServeOptions& options, const Cluster& cluster) {
  cluster.check();
  PserverOptions settings{.index = options.index,
                          .pservers = options.pservers,
                          .rendezvous = options.rendezvous,
                          .program = options.program,
                          .storage = options.storage,
                          .memory_limit = options.memory_limit};
  if (settings.program) {
    verify(*settings.program, all_ops());
    settings.index = static_cast<int>(settings.program->attrs.get<int64_t>("pserver"));
    settings.pservers = static_cast<int>(settings.program->attrs.get<int64_t>("pservers"));
  }
  checked_place(settings.index, settings.pservers);
  settings.on_others_failure = [index = settings.index] {
    environment::tell_launcher("follows", "pserver", index);
  };
  settings.tell_launcher = [](const char* what, int trainer) {
    environment::tell_launcher(what, "trainer", trainer);
  };
  if (!settings.rendezvous.empty()) std::ignore = Address::parse(settings.rendezvous);
  if (settings.storage && !is_remote(*settings.storage) &&
      kind_of(*settings.storage) != PathKind::kFolder) {
    fail("the storage {} is not a folder", settings.storage->native());
  }
  const int peers = peers_on_this_host(settings.rendezvous, settings.pservers);
  settings.threads = options.threads ? *options.threads : share_of_cores(peers);
  ThreadPool pool(settings.threads);
  if (options.spill)
    settings.spill = std::make_shared<Spill>(*options.spill, options.memory_limit, peers);
  std::unique_ptr<RealNetwork> network = listen_as_pserver(options.listen, cluster, settings);
  PserverThread thread(std::move(network), settings, &pool, cluster.metrics);
  if (options.on_listening) options.on_listening(settings.address);
  if (const std::string failure = thread.wait(true); !failure.empty()) throw Error(failure);
}

std::string status(const std::string& address, const Cluster& cluster) {
  constexpr Seconds kPatience = 5;
  cluster.check();
  std::ignore = Address::parse(address);
  return ask_status(*make_dialling_network(cluster), address,
                    std::min(kPatience, cluster.dead_seconds));
}

}  // namespace cleave
