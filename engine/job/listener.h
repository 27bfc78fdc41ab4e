#pragma once

#include <memory>
#include <string>

#include "engine/cluster.h"
#include "rpc/server/options.h"

namespace cleave {

class RealNetwork;

// A pserver's network over gRPC. Completes the options with its address and its time limits.
//
// With no `listen`, pserver 0 takes the options' rendezvous, another pserver a free port on its
// route to that, and one with no rendezvous a free port on loopback.
std::unique_ptr<RealNetwork> listen_as_pserver(const std::string& listen, const Cluster& cluster,
                                               PserverOptions& options);

}  // namespace cleave
