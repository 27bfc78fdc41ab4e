#pragma once

#include <string>

namespace cleave {

// Of so many processes of a role, whose job meets at that address, those known to be on this host.
int peers_on_this_host(const std::string& address, int peers);
// This process's threads, if it shares its host with so many of its role: or CLEAVE_THREADS.
int share_of_cores(int peers);

}  // namespace cleave
