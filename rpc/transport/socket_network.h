#pragma once

#include <memory>

#include "rpc/transport/network_options.h"
#include "rpc/transport/real_network.h"

namespace cleave {

// Links to other processes: through shared memory on this host, and otherwise over gRPC. Throws if
// it cannot listen. Its destructor first delivers what closed links still owe, for two seconds at
// most.
std::unique_ptr<RealNetwork> make_socket_network(const NetworkOptions& options);

}  // namespace cleave
