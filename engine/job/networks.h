#pragma once

#include <memory>
#include <string>

#include "engine/cluster.h"
#include "rpc/server/options.h"

namespace cleave {

class RealNetwork;

inline TimeLimits limits_of(const Cluster& cluster) {
  return {cluster.stall_seconds, cluster.dead_seconds, cluster.timeout_seconds};
}

// These two are over gRPC, with the cluster's token and certificates.
std::unique_ptr<RealNetwork> make_dialling_network(const Cluster& cluster);
// A pserver's network. Completes the options with its address and its time limits.
//
// With no `listen`, pserver 0 takes the options' rendezvous, another pserver a free port on its
// route to that, and one with no rendezvous a free port on loopback.
std::unique_ptr<RealNetwork> listen_as_pserver(const std::string& listen, const Cluster& cluster,
                                               PserverOptions& options);

}  // namespace cleave
