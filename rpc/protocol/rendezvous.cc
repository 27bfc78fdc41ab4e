#include "rpc/protocol/rendezvous.h"

#include <algorithm>

#include "framework/base/error.h"

namespace cleave {

Rendezvous::Rendezvous(Network& network, const std::string& own_address, int pservers)
    : network_(&network), addresses_(pservers) {
  addresses_[0] = own_address;
}

void Rendezvous::add(Link link, const wire::Registration& registration) {
  if (registration.pservers() != addresses_.size() || registration.pserver() >= addresses_.size()) {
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

void Rendezvous::locate(Link link, uint64_t request) {
  asking_.emplace_back(link, request);
  answer();
}

void Rendezvous::forget(Link link) {
  std::erase_if(asking_, [&](const auto& question) { return question.first == link; });
}

bool Rendezvous::has_pserver_on(Link link) const { return std::ranges::count(pservers_, link) > 0; }

Names Rendezvous::missing() const {
  Names names;
  for (size_t pserver = 1; pserver < addresses_.size(); ++pserver) {
    if (addresses_[pserver].empty()) names.push_back(fmt::format("pserver {}", pserver));
  }
  return names;
}

void Rendezvous::answer() {
  if (!missing().empty()) return;
  for (const auto& [link, request] : std::exchange(asking_, {})) {
    Message message;
    message.header.mutable_reply()->set_id(request);
    for (const std::string& address : addresses_)
      message.header.mutable_reply()->add_texts(address);
    network_->send(link, std::move(message));
  }
}

void Rendezvous::dismiss(const std::string& failure) {
  std::vector<Link> links = std::exchange(pservers_, {});
  for (const auto& [link, request] : std::exchange(asking_, {})) links.push_back(link);
  for (const Link link : links) {
    if (!failure.empty()) network_->send(link, failure_message(failure));
    network_->close(link);
  }
}

}  // namespace cleave
