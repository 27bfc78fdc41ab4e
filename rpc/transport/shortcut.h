#pragma once

#include <memory>
#include <string>
#include <utility>

#include "rpc/transport/real_network.h"

namespace cleave {

// Joins two networks of one process: what `caller` sends to `address` reaches `listener` without
// being serialized. All their other links stay as they are. Each of the two results stands for the
// network at its place.
std::pair<std::unique_ptr<RealNetwork>, std::unique_ptr<RealNetwork>> add_shortcut(
    std::unique_ptr<RealNetwork> caller, std::unique_ptr<RealNetwork> listener,
    const std::string& address);

}  // namespace cleave
