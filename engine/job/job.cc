#include "engine/job.h"

#include <exception>
#include <mutex>
#include <vector>

#include "engine/job/environment.h"
#include "engine/job/networks.h"
#include "engine/job/pserver_thread.h"
#include "framework/base/error.h"
#include "framework/base/file.h"
#include "framework/base/hash.h"
#include "framework/base/thread_pool.h"
#include "framework/runtime/interrupt.h"
#include "framework/runtime/trace.h"
#include "rpc/client/session.h"
#include "rpc/transport/in_process.h"

namespace cleave {
namespace {

// Gives the trainer's network a shortcut to the pserver.
std::unique_ptr<PserverThread> colocate_pserver(const Cluster& cluster,
                                                std::unique_ptr<RealNetwork>& network,
                                                ThreadPool& pool) {
  PserverOptions options{.index = cluster.rank,
                         .pservers = cluster.trainers,
                         .rendezvous = cluster.rendezvous,
                         .threads = pool.threads(),
                         .embedded = true};
  const std::string listed = cluster.pservers.empty() ? "" : cluster.pservers[cluster.rank];
  std::unique_ptr<RealNetwork> listener = listen_as_pserver(listed, cluster, options);
  // The shortcut goes by the very text that the trainer dials.
  const std::string given =
      listed.empty() && options.is_coordinator() ? cluster.rendezvous : listed;
  InProcessHub hub;
  listener = hub.attach(given.empty() ? options.address : given, std::move(listener));
  network = hub.attach("trainer", std::move(network));
  return std::make_unique<PserverThread>(std::move(listener), std::move(options), &pool,
                                         cluster.metrics);
}

// The liveness limit ends this wait.
void deliver_goodbye(RealNetwork& network, int rank, Seconds stall) {
  const Seconds began = network.now();
  for (int reports = 1; !network.drain(kTick); check_interrupt()) {
    if (network.now() < began + (reports * stall)) continue;
    network.report(fmt::format("trainer {} has waited {:.0f} s for the pservers to hear it leave",
                               rank, reports++ * stall));
  }
}

}  // namespace

struct Job::Parts {
  Seconds stall = 0;
  std::once_flag told_of_batches;
  std::once_flag told_of_stand_ins;
  std::optional<ThreadPool> pool;  // of a colocated pserver
  std::vector<std::unique_ptr<PserverThread>> pservers;
  std::unique_ptr<RealNetwork> network;
  std::unique_ptr<Session> session;
};

Job::Job(const Cluster& cluster, int local_pservers) : parts_(std::make_unique<Parts>()) {
  cluster.check();
  default_threads_ = cluster.default_threads();
  parts_->stall = cluster.stall_seconds;
  name_in_trace(fmt::format("trainer {}", cluster.rank));
  SessionOptions options{.pservers = cluster.pservers,
                         .rendezvous = cluster.rendezvous,
                         .rank = cluster.rank,
                         .trainers = cluster.trainers,
                         .limits = limits_of(cluster),
                         .embedded = cluster.is_local(),
                         .colocated = cluster.colocate};
  if (cluster.has_views()) {
    if (cluster.views.empty()) {
      fail(
          "{} needs a folder that all pservers see: give checkpoint_dir, set CLEAVE_VIEWS, or "
          "give cleave launch {}",
          cluster.copies > 1 ? "copies=2" : "max_pservers",
          cluster.copies > 1 ? "--copies 2" : "--max-pservers");
    }
    options.views = absolute_path(cluster.views);
    options.copies = cluster.copies;
    options.places = cluster.max_pservers.value_or(0);
  }
  options.incarnation = hash_bytes(unique_suffix());
  if (cluster.is_local()) {
    constexpr int kMostThreads = 1024;
    if (local_pservers < 1 || local_pservers > kMostThreads) {
      fail("one process can have 1 to {} pservers, not {}", kMostThreads, local_pservers);
    }
    InProcessHub hub;
    // The only one works on the trainer's threads.
    const int threads = local_pservers == 1 ? default_threads_ : 1;
    for (int pserver = 0; pserver < local_pservers; ++pserver) {
      const std::string& name = options.pservers.emplace_back(std::to_string(pserver));
      parts_->pservers.push_back(std::make_unique<PserverThread>(
          hub.attach(name),
          PserverOptions{.address = "in this process", .threads = threads, .embedded = true}));
    }
    InProcessHub::DirectCall direct;
    // Several pservers gain by working side by side, and a trace shows each on its own thread.
    if (local_pservers == 1 && !is_tracing()) {
      direct = std::bind_front(&PserverThread::handle_here, parts_->pservers[0].get());
    }
    parts_->network = hub.attach("trainer", nullptr, std::move(direct));
  } else {
    environment::tell_launcher("joined", "trainer", cluster.rank);
    options.is_replaced = !cluster.colocate && !environment::variable("CLEAVE_ROLL").empty();
    options.on_others_failure = [rank = cluster.rank] {
      environment::tell_launcher("follows", "trainer", rank);
    };
    options.on_parting = [rank = cluster.rank](bool is_drained) {
      environment::tell_launcher(is_drained ? "drained" : "expelled", "trainer", rank);
    };
    parts_->network = make_dialling_network(cluster);
    if (cluster.colocate)
      parts_->pservers.push_back(
          colocate_pserver(cluster, parts_->network, parts_->pool.emplace(default_threads_)));
  }
  try {
    parts_->session = std::make_unique<Session>(*parts_->network, std::move(options));
  } catch (const Error& error) {
    // A pserver does not take the word of a trainer that it has yet to admit.
    for (const auto& pserver : parts_->pservers)
      pserver->stop(fmt::format("has ended: {}", error.what()));
    throw;
  }
}

Job::Job(Network& network, const SessionOptions& options) : parts_(std::make_unique<Parts>()) {
  parts_->session = std::make_unique<Session>(network, options);
}

Job::~Job() {
  if (is_inherited()) {
    // Its threads stayed in the parent, and its connections are the parent's.
    std::ignore = parts_.release();
    return;
  }
  try {
    if (std::uncaught_exceptions() > exceptions_) abort("an exception ended its work");
    leave();
  } catch (...) {  // NOLINT(bugprone-empty-catch): an interrupt has stopped the pserver, as asked.
  }
}

bool Job::is_open() const { return !is_inherited() && parts_->session->is_open(); }

int Job::copies() const { return parts_->session->copies(); }

Session& Job::session() const {
  owner_.check_is_this("job");
  return *parts_->session;
}

std::pair<int64_t, int64_t> Job::traffic() const {
  const Traffic traffic = parts_->network ? parts_->network->traffic() : Traffic();
  return {traffic.sent, traffic.received};
}

void Job::note_own_batches() {
  if (session().trainers() == 1) return;
  std::call_once(parts_->told_of_batches, environment::tell_launcher, "pushes", "trainer",
                 session().rank());
}

void Job::note_replaceable() {
  std::call_once(parts_->told_of_stand_ins, environment::tell_launcher, "replaceable", "trainer",
                 session().rank());
}

void Job::leave() {
  if (!is_open()) return;
  session().leave();
  if (parts_->network) deliver_goodbye(*parts_->network, session().rank(), parts_->stall);
  for (const auto& pserver : parts_->pservers) pserver->wait();
}

void Job::abort(const std::string& cause) {
  if (is_inherited()) return;
  session().abort(fmt::format("trainer {} failed: {}", session().rank(), cause));
  constexpr Seconds kPatience = 2 * kLinger;  // in which a closed link gives up
  if (parts_->network) parts_->network->drain(kPatience);
  for (const auto& pserver : parts_->pservers) {
    pserver->wait_at_most(kPatience);
    // If it still runs, the other trainers are making a last save.
    pserver->stop();
    pserver->wait_at_most(session().limits().timeout);
  }
}

}  // namespace cleave
