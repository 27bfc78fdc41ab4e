#pragma once

#include "engine/cluster.h"
#include "rpc/transport/grpc_network.h"

namespace cleave {

// Reads the cluster's certificates, and finds its token. The user's token file is made on first
// use, with mode 0600, in $XDG_CONFIG_HOME/cleave or ~/.config/cleave.
GrpcOptions grpc_options_of(const Cluster& cluster);
// The same, with what a pserver adds in a job that mpirun spreads over hosts.
GrpcOptions grpc_options_of_pserver(const Cluster& cluster, bool is_rendezvous);

inline TimeLimits limits_of(const Cluster& cluster) {
  return {cluster.stall_seconds, cluster.dead_seconds, cluster.timeout_seconds};
}

}  // namespace cleave
