#pragma once

#include <future>
#include <map>
#include <string>
#include <vector>

#include "rpc/transport/socket.h"

namespace cleave {

struct Address {
  std::string host;  // a name, or an IP address without brackets
  int port = 0;

  // Throws unless the text is host:port, with an IPv6 address in brackets.
  static Address parse(const std::string& text);

  [[nodiscard]] std::string text() const;
  [[nodiscard]] bool is_numeric() const;
  [[nodiscard]] bool is_ipv6() const { return host.find(':') != std::string::npos; }
  // With the host as each of its IP addresses, IPv4 first. Throws if it has none.
  [[nodiscard]] std::vector<Address> all_resolved() const;
  [[nodiscard]] Address resolved() const { return all_resolved().front(); }
  // These two need a resolved address.
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] bool is_wildcard() const { return host == "0.0.0.0" || host == "::"; }
  // Debian resolves a machine's own name to 127.0.1.1, though other machines reach it by that name.
  [[nodiscard]] bool is_own_name_on_loopback() const;
  // What to bind, so that all who are given this address get through.
  [[nodiscard]] Address for_listening() const {
    return is_own_name_on_loopback() ? Address{"0.0.0.0", port} : *this;
  }
  // This machine's IP address on the route to it. Sends nothing.
  [[nodiscard]] std::string own_host_towards() const;
  // A listening socket that never blocks, and its resolved address with the port that it got. A
  // wildcard covers IPv4 and IPv6. Throws with the system's reason.
  [[nodiscard]] std::pair<Socket, Address> listen() const;
};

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
