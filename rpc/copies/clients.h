#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>

#include "rpc/copies/channels.h"

namespace cleave {

// The trainers' links to one pserver process. Each trainer has one to every process of the view, so
// a backup that takes over knows which of them are alive, however long they compute.
class Clients {
 public:
  explicit Clients(Network& network) : network_(&network) {}

  void add(const wire::Attach& attach, Link link) {
    clients_[attach.client()] = {link};
    on_link_[link] = attach.client();
    trainers_ = attach.trainers();
  }
  // False if it was no trainer's.
  bool lose(Link link, const std::string& reason) {
    const auto found = on_link_.extract(link);
    if (found) clients_[found.mapped()] = {.fate = reason};
    return !found.empty();
  }
  void send_to_all(const Message& message) const {
    for (const auto& [link, client] : on_link_) network_->send(link, message);
  }
  void close() {
    for (const auto& [link, client] : std::exchange(on_link_, {})) network_->close(link);
    clients_.clear();
  }

  [[nodiscard]] std::optional<Client> on(Link link) const {
    const auto found = on_link_.find(link);
    return found == on_link_.end() ? std::nullopt : std::optional(found->second);
  }
  [[nodiscard]] bool knows(Client client) const { return clients_.contains(client); }
  // 0 if there is none.
  [[nodiscard]] Link link_of(Client client) const {
    return knows(client) ? clients_.at(client).link : 0;
  }
  // To follow its name, once its link is gone.
  [[nodiscard]] std::string fate_of(Client client) const {
    return knows(client) ? clients_.at(client).fate : "";
  }
  [[nodiscard]] bool have_all_come() const {
    return clients_.size() >= std::max<size_t>(trainers_, 1);
  }
  [[nodiscard]] bool has_links() const { return !on_link_.empty(); }
  // Whether half of them have been heard within that time. If not, it is this process that is cut
  // off. The link of a trainer that was replaced lingers, and must not count beside the new one.
  [[nodiscard]] bool are_heard(Seconds within) const {
    size_t heard = 0;
    for (const auto& [link, client] : on_link_)
      heard += network_->health(link).silence < within ? 1 : 0;
    return heard > 0 && 2 * heard >= std::min(on_link_.size(), trainers_);
  }

 private:
  struct Known {
    Link link = 0;
    std::string fate;
  };

  Network* network_;
  size_t trainers_ = 0;  // of the job
  std::map<Client, Known> clients_;
  std::map<Link, Client> on_link_;
};

}  // namespace cleave
