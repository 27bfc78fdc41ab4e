#include "engine/job/host_thread.h"

#include <chrono>

#include "engine/all_ops.h"
#include "engine/job/credentials.h"
#include "framework/runtime/interrupt.h"
#include "framework/runtime/trace.h"
#include "rpc/protocol/host.h"
#include "rpc/transport/address.h"

namespace cleave {

HostThread::HostThread(std::unique_ptr<RealNetwork> network, HostOptions options)
    : address_(options.address),
      thread_([this, network = std::move(network), options = std::move(options)]() mutable {
        serve(*network, std::move(options));
      }) {}

std::unique_ptr<RealNetwork> listen_as_pserver(const std::string& address, const Cluster& cluster,
                                               HostOptions& options) {
  GrpcOptions grpc = grpc_options_of(cluster);
  grpc.listen = address;
  std::unique_ptr<RealNetwork> network = make_grpc_network(grpc);
  const Address bound = Address::parse(network->address());
  // A name stays a name, since a certificate may be made out to it.
  Address known_as{Address::parse(address).host, bound.port};
  if (bound.is_wildcard() && !options.rendezvous.empty()) {
    known_as.host = Address::parse(options.rendezvous).own_host_towards();
  }
  if (!bound.is_loopback() && grpc.certificate.empty()) {
    network->report(fmt::format(
        "warning: the pserver at {} listens beyond loopback without TLS, so its token and data "
        "travel in the clear; set CLEAVE_TLS_CERT, CLEAVE_TLS_KEY and CLEAVE_TLS_CA",
        bound.text()));
  }
  options.address = known_as.text();
  options.limits = limits_of(cluster);
  return network;
}

HostThread::~HostThread() {
  stop();
  thread_.join();
}

void HostThread::serve(RealNetwork& network, HostOptions options) {
  Host host(network, std::move(options), all_ops());
  while (!host.ended()) {
    if (std::optional<LinkEvent> event = network.next(kTick)) host.handle(std::move(*event));
    const std::scoped_lock lock(mutex_);
    if (stopping_) host.stop("was told to stop");
    host.tick();
  }
  // Only a trainer may have told the host its number.
  name_in_trace(host.name());
  flush_trace();
  const std::scoped_lock lock(mutex_);
  failure_ = host.failure();
  changed_.notify_all();
}

void HostThread::stop() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
}

std::string HostThread::wait() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::duration<Seconds>(kTick),
                      [&] { return failure_.has_value(); });
    if (failure_) return *failure_;
    lock.unlock();
    try {
      check_interrupt();
    } catch (...) {
      stop();
      throw;
    }
  }
}

}  // namespace cleave
