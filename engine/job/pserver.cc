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
#include "rpc/client/inquiry.h"
#include "rpc/server/block_runner.h"
#include "rpc/transport/address.h"
#include "rpc/transport/real_network.h"

namespace cleave {

namespace {

std::unique_ptr<RealNetwork> dial(const std::string& address, const Cluster& cluster) {
  cluster.check();
  std::ignore = Address::parse(address);
  return make_dialling_network(cluster);
}

Seconds patience_of(const Cluster& cluster) { return std::min(5.0, cluster.dead_seconds); }

}  // namespace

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
  const bool joins = options.spare && settings.is_spare() && !settings.program;
  if (joins && settings.rendezvous.empty()) fail("a spare pserver needs a rendezvous");
  checked_place(joins ? 0 : settings.index, settings.pservers);
  settings.on_others_failure = [index = settings.index] {
    environment::tell_launcher("follows", "pserver", index);
  };
  settings.tell_launcher = environment::tell_launcher;
  settings.on_drained = [&options, index = settings.index] {
    if (options.on_drained) options.on_drained();
    environment::tell_launcher("drained", "pserver", index);
  };
  settings.is_launched = !environment::variable("CLEAVE_LAUNCHED").empty();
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
  return ask_status(*dial(address, cluster), address, patience_of(cluster));
}

std::string resize(const std::string& address, std::optional<int> pservers,
                   std::optional<int> trainers, const Cluster& cluster) {
  if (!pservers && !trainers) fail("resize needs a number of pservers, or of trainers");
  if (pservers.value_or(1) < 1 || trainers.value_or(1) < 1)
    fail("a job needs a pserver and a trainer");
  wire::Resize wanted;
  if (pservers) wanted.set_pservers(*pservers);
  if (trainers) wanted.set_trainers(*trainers);
  return ask_to_resize(*dial(address, cluster), address, wanted, patience_of(cluster));
}

}  // namespace cleave
