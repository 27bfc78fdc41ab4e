#include "rpc/cluster/coordinator.h"

#include <algorithm>

#include "framework/base/error.h"

namespace cleave {

Coordinator::Coordinator(Network& network, std::string rendezvous, const wire::Registration& own)
    : network_(&network),
      rendezvous_(std::move(rendezvous)),
      addresses_(own.pserver() == kPserver ? own.pservers() : 1) {
  addresses_[kPserver] = own.address();
  if (rendezvous_.empty()) return;
  Message message;
  *message.header.mutable_registration() = own;
  remote_ = pservers_.emplace_back(network.connect(rendezvous_));
  network.send(remote_, std::move(message));
}

void Coordinator::add(Link link, const wire::Registration& registration) {
  if (is_spare(registration)) fail("a spare can join only a job with --copies 2 or --max-pservers");
  if (registration.pservers() != addresses_.size()) {
    fail("the job has {} pservers, so it has no pserver {} of {}", addresses_.size(),
         registration.pserver(), registration.pservers());
  }
  std::string& address = addresses_[registration.pserver()];
  if (!address.empty())
    fail("the job already has pserver {} ({})", registration.pserver(), address);
  address = registration.address();
  pservers_.push_back(link);
  answer();
}

void Coordinator::locate(Link link, uint64_t request) {
  asking_.emplace_back(link, request);
  answer();
}

std::string Coordinator::forget(Link link) {
  std::erase_if(asking_, [&](const auto& question) { return question.first == link; });
  if (link != remote_) return {};
  remote_ = 0;  // a link that is gone no longer tells whether it ever connected
  return remote_name();
}

std::string Coordinator::remote_name() const {
  return fmt::format("pserver {} ({})", kPserver, rendezvous_);
}

bool Coordinator::joins_pservers(Link link) const {
  return std::ranges::count(pservers_, link) > 0;
}

Names Coordinator::missing() const {
  if (remote_ != 0 && !network_->health(remote_).ever_connected) return {remote_name()};
  Names names;
  for (size_t pserver = 0; pserver < addresses_.size(); ++pserver) {
    if (addresses_[pserver].empty()) names.push_back(fmt::format("pserver {}", pserver));
  }
  return names;
}

std::string Coordinator::describe_addresses() const {
  std::string text;
  for (size_t pserver = 0; pserver < addresses_.size(); ++pserver) {
    if (pserver == kPserver || addresses_[pserver].empty()) continue;
    text += fmt::format("pserver {} is at {}\n", pserver, addresses_[pserver]);
  }
  return text;
}

void Coordinator::answer() {
  if (std::ranges::count(addresses_, "") > 0) return;
  for (const auto& [link, request] : std::exchange(asking_, {})) {
    Message message;
    message.as_reply().set_id(request);
    message.as_reply().mutable_located()->mutable_addresses()->Add(addresses_.begin(),
                                                                   addresses_.end());
    network_->send(link, std::move(message));
  }
}

void Coordinator::dismiss(const std::string& failure) {
  std::vector<Link> links = std::exchange(pservers_, {});
  for (const auto& [link, request] : std::exchange(asking_, {})) links.push_back(link);
  for (const Link link : links) {
    if (!failure.empty()) network_->send(link, failure_message(failure));
    network_->close(link);
  }
}

}  // namespace cleave
