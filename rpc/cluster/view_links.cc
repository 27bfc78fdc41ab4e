#include "rpc/cluster/view_links.h"

#include <algorithm>

namespace cleave {

Message view_message(const wire::View& view) {
  Message message;
  *message.header.mutable_view() = view;
  return message;
}

void ViewLinks::follow(const wire::View& view) {
  for (const wire::View::Process& process : view.processes()) {
    if (process.id() == own_.process() || peers_.contains(process.id())) continue;
    const Link link = peers_[process.id()].link = network_->connect(process.address());
    ids_[link] = process.id();
    Message greeting;
    wire::Attach& attach = *greeting.header.mutable_attach() = own_;
    attach.set_to(process.id());
    attach.set_address(process.address());
    network_->send(link, std::move(greeting));
  }
  for (auto& [id, peer] : peers_) {
    if (std::exchange(peer.told, view.number()) != view.number())
      network_->send(peer.link, view_message(view));
  }
  std::erase_if(peers_, [&](const auto& entry) {
    if (find_process(view, entry.first) != nullptr) return false;
    network_->close(entry.second.link);
    ids_.erase(entry.second.link);
    return true;
  });
}

bool ViewLinks::take(const LinkEvent& event) {
  const auto id = ids_.find(event.link);
  if (id == ids_.end()) return false;
  Peer& peer = peers_.at(id->second);
  if (!event.message) {
    peer.death = event.reason;
    peer.loss = event.loss;
  } else if (event.message->header.has_attach()) {
    peer.has_answered = event.message->header.attach().process() == id->second;
    if (!peer.has_answered) peer.death = "is dead: a new process has its address";
  }
  return true;
}

void ViewLinks::forget_the_dead() {
  std::erase_if(peers_, [&](const auto& entry) {
    if (entry.second.death.empty()) return false;
    network_->close(entry.second.link);
    ids_.erase(entry.second.link);
    return true;
  });
}

void ViewLinks::close() {
  for (const auto& [link, id] : std::exchange(ids_, {})) network_->close(link);
  peers_.clear();
}

Link ViewLinks::link_to(ProcessId id) const {
  const auto peer = peers_.find(id);
  return peer == peers_.end() ? 0 : peer->second.link;
}

bool ViewLinks::is_forgotten() const {
  return std::ranges::any_of(
      peers_, [](const auto& entry) { return entry.second.loss == LinkLoss::kForgotten; });
}

ViewLinks::Condition ViewLinks::condition_of(ProcessId id) const {
  const auto found = peers_.find(id);
  if (found == peers_.end()) return {};
  const Peer& peer = found->second;
  const LinkHealth health = network_->health(peer.link);
  Condition condition{health.silence, peer.has_answered, peer.death};
  if (peer.death.empty() && health.nobody_listens)
    condition.death = "is dead: nobody listens there any more";
  condition.is_certain = !condition.death.empty() && peer.loss == LinkLoss::kCertain;
  return condition;
}

}  // namespace cleave
