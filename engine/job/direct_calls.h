#pragma once

#include <memory>

#include "engine/job/pserver_thread.h"
#include "rpc/transport/real_network.h"

namespace cleave {

// For the only caller of a pserver in the same process, which must outlive the result. A small
// exchange is served on the thread that sends it, since waking the pserver's thread and being woken
// by it would cost more than the two gain by working side by side. Messages keep their order.
std::unique_ptr<RealNetwork> add_direct_calls(std::unique_ptr<RealNetwork> network,
                                              PserverThread& pserver);

}  // namespace cleave
