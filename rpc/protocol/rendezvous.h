#pragma once

#include <string>
#include <vector>

#include "framework/ir/attrs.h"
#include "rpc/protocol/network.h"

namespace cleave {

// Pserver 0's book of addresses: the other pservers register, and trainers ask for the list.
class Rendezvous {
 public:
  Rendezvous(Network& network, const std::string& own_address, int pservers);

  // Throws if the job has no such pserver, or has it already.
  void add(Link link, const wire::Registration& registration);
  // Answers once every pserver has registered.
  void locate(Link link, uint64_t request);
  void forget(Link link);

  [[nodiscard]] bool has_pserver_on(Link link) const;
  // "pserver 1", for each that has not registered.
  [[nodiscard]] Names missing() const;
  [[nodiscard]] const Names& addresses() const { return addresses_; }
  // Sends the last words, if any, to all who registered or still ask, and closes their links.
  void dismiss(const std::string& failure);

 private:
  void answer();

  Network* network_;
  Names addresses_;
  std::vector<Link> pservers_;
  std::vector<std::pair<Link, uint64_t>> asking_;
};

}  // namespace cleave
