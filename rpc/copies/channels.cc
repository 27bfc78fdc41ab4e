#include "rpc/copies/channels.h"

namespace cleave {

bool Channels::is_next(Client client, const wire::Route& route) const {
  const auto channel = channels_.find(client);
  return route.sequence() == (channel == channels_.end() ? 0 : channel->second.received) + 1;
}

bool Channels::take(Client client, const wire::Route& route) {
  Channel& channel = channels_[client];
  channel.received = route.sequence();
  while (!channel.kept.empty() &&
         channel.kept.front().second.header.route().sequence() <= route.received()) {
    channel.kept.pop_front();
  }
  return !channel.is_closed;
}

void Channels::send(Client client, Message message, uint64_t record) {
  const std::scoped_lock lock(mutex_);
  const auto found = channels_.find(client);
  if (found == channels_.end() || found->second.is_closed) return;
  Channel& channel = found->second;
  wire::Route& route = *message.header.mutable_route();
  route.set_sequence(++channel.sent);
  route.set_received(channel.received);
  channel.is_closed = route.closes();
  channel.kept.emplace_back(record, std::move(message));
  ++sent_;
  if (released_.contains(client)) holding_.insert(client);
}

void Channels::close(Client client, uint64_t record) {
  Message message;
  message.header.mutable_route()->set_closes(true);
  send(client, std::move(message), record);
}

std::vector<Client> Channels::open() const {
  std::vector<Client> clients;
  for (const auto& [client, channel] : channels_) {
    if (!channel.is_closed) clients.push_back(client);
  }
  return clients;
}

void Channels::begin_term() {
  released_.clear();
  holding_.clear();
}

void Channels::resume(Client client, uint64_t received) {
  released_[client] = received;
  if (channels_.contains(client)) holding_.insert(client);
}

void Channels::release(uint64_t safe, absl::FunctionRef<void(Client, Message)> transmit) {
  std::erase_if(holding_, [&](Client client) {
    uint64_t& released = released_.at(client);
    for (const auto& [record, message] : channels_.at(client).kept) {
      if (message.header.route().sequence() <= released) continue;
      if (record > safe) return false;
      ++released;
      transmit(client, message);
    }
    return true;
  });
}

}  // namespace cleave
