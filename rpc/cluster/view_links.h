#pragma once

#include <map>
#include <optional>
#include <string>

#include "rpc/cluster/view.h"
#include "rpc/link/network.h"

namespace cleave {

// A trainer's or a pserver process's links to all pserver processes of a view.
class ViewLinks {
 public:
  struct Condition {
    Seconds silence = 0;
    bool has_answered = false;
    std::string death;        // to follow its name, if waiting for it is of no use
    bool is_certain = false;  // and not only a silence
  };

  // `own` says who dials.
  ViewLinks(Network& network, wire::Attach own) : network_(&network), own_(std::move(own)) {}

  // Dials the processes that are new, leaves those that have gone, and tells all of them the view.
  void follow(const wire::View& view);
  // Heeds the loss of such a link, and an answer that comes from another process than was dialled.
  // False if the link is none of these.
  bool take(const LinkEvent& event);
  // The next call of `follow` dials them again.
  void forget_the_dead();
  void close();

  // 0 if there is none.
  [[nodiscard]] Link link_to(ProcessId id) const;
  // Whether some living process has given this one up, as after a freeze.
  [[nodiscard]] bool is_forgotten() const;
  [[nodiscard]] Condition condition_of(ProcessId id) const;

 private:
  struct Peer {
    Link link = 0;
    std::optional<uint64_t> told;  // that view
    bool has_answered = false;
    std::string death;
    LinkLoss loss = LinkLoss::kCertain;
  };

  Network* network_;
  wire::Attach own_;
  std::map<ProcessId, Peer> peers_;
  std::map<Link, ProcessId> ids_;
};

Message view_message(const wire::View& view);

}  // namespace cleave
