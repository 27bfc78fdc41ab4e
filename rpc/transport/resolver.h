#pragma once

#include <future>
#include <map>
#include <string>
#include <vector>

#include "rpc/transport/address.h"

namespace cleave {

// Looks names up as a listener does, through the system, but never waits. gRPC's own resolver reads
// only DNS and /etc/hosts, and so misses the names of nss_slurm, NIS and LDAP. Not thread-safe.
class Resolver {
 public:
  // The IP addresses of host:port, or none yet: then ask again. Throws if it has none.
  std::vector<Address> poll(const std::string& address);

 private:
  // A slow lookup outlives the try that began it, and serves the next.
  std::map<std::string, std::future<std::vector<Address>>> lookups_;
};

}  // namespace cleave
