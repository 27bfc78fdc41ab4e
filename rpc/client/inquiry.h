#pragma once

#include <string>

#include "rpc/link/network.h"

// What a process that is not in a job can ask of it. Each throws if the pserver does not answer
// within that time.
namespace cleave {

// What `cleave status` prints.
std::string ask_status(Network& network, const std::string& address, Seconds patience);
// Says what the job will do. Throws, with nothing changed, if it cannot.
std::string ask_to_resize(Network& network, const std::string& address, const wire::Resize& resize,
                          Seconds patience);

}  // namespace cleave
