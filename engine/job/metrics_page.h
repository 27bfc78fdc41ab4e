#pragma once

#include <functional>
#include <string>

#include "rpc/server/figures.h"
#include "rpc/server/options.h"
#include "rpc/transport/real_network.h"

namespace cleave {

using PublishMetrics = std::function<void(const PserverFigures& figures, Traffic traffic)>;

// Serves a pserver's figures at /metrics, for Prometheus, while the result lives. It answers on a
// thread of its own, so also while the pserver is busy. With no address, the result is null.
PublishMetrics open_metrics(const std::string& address, const PserverOptions& options);

}  // namespace cleave
