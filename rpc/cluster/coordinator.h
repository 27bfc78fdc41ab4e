#pragma once

#include <string>
#include <vector>

#include "framework/ir/attrs.h"
#include "rpc/link/network.h"

namespace cleave {

// Whether it is none of the pservers that the job waits for.
inline bool is_spare(const wire::Registration& registration) {
  return registration.pserver() >= registration.pservers();
}

// One pserver of a job is its coordinator. The other pservers register with it, and trainers ask it
// for their addresses. For each plan it keeps the Ledger, gathers the values of barriers, and holds
// back trainers that are too far ahead. Every pserver has one of these: the coordinator itself, or
// its link to the coordinator.
class Coordinator {
 public:
  static constexpr int kPserver = 0;

  // With no `rendezvous`, this may turn out to be the coordinator, and awaits the other `pservers`.
  Coordinator(Network& network, std::string rendezvous, const wire::Registration& own);

  // Throws if the job has no such pserver, or has it already.
  void add(Link link, const wire::Registration& registration);
  // Answers once every pserver has registered.
  void locate(Link link, uint64_t request);
  // Gives the coordinator's name if the link that is gone led to it.
  std::string forget(Link link);

  // Whether it leads to the coordinator, or to a pserver that has registered.
  [[nodiscard]] bool joins_pservers(Link link) const;
  // The pservers that have not registered, or the coordinator if it has never answered.
  [[nodiscard]] Names missing() const;
  [[nodiscard]] std::string describe_addresses() const;
  // Sends the last words, if any, to those pservers and to all who still ask, and closes the links.
  void dismiss(const std::string& failure);

 private:
  [[nodiscard]] std::string remote_name() const;
  void answer();

  Network* network_;
  std::string rendezvous_;
  Link remote_ = 0;
  Names addresses_;
  std::vector<Link> pservers_;
  std::vector<std::pair<Link, uint64_t>> asking_;
};

}  // namespace cleave
