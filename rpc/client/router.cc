#include "rpc/client/router.h"

#include <algorithm>

namespace cleave {

Router::Router(Network& network, const wire::View& view, wire::Attach own, const TimeLimits& limits)
    : network_(&network),
      patience_(limits.dead),
      channels_(view.places_size()),
      links_(network, std::move(own)) {
  adopt(view);
}

void Router::transmit(int place, Message message) {
  const Channel& channel = channels_[place];
  wire::Route& route = *message.header.mutable_route();
  route.set_place(place);
  route.set_term(channel.term.value_or(0));
  route.set_received(channel.received);
  network_->send(channel.link, std::move(message));
}

void Router::send(Link link, Message message) {
  Channel& channel = channels_.at(link - 1);
  const std::scoped_lock lock(channel.mutex);
  if (channel.is_closed) return;
  channel.is_closed = message.header.route().closes();
  message.header.mutable_route()->set_sequence(++channel.sent);
  channel.kept.push_back(message);
  transmit(static_cast<int>(link - 1), std::move(message));
}

void Router::close(Link link) {
  Message message;
  message.header.mutable_route()->set_closes(true);
  send(link, std::move(message));
}

void Router::send_ahead(Link link, Message values) {
  Channel& channel = channels_.at(link - 1);
  const std::scoped_lock lock(channel.mutex);
  // A connection forgets such values at its next exchange, for whichever place that is.
  if (!channel.shares_link) network_->send_ahead(channel.link, std::move(values));
}

LinkHealth Router::health(Link link) {
  Channel& channel = channels_.at(link - 1);
  const std::scoped_lock lock(channel.mutex);
  return network_->health(channel.link);
}

wire::View Router::view() const {
  const std::scoped_lock lock(mutex_);
  return view_;
}

bool Router::has_channels() const {
  const std::scoped_lock lock(mutex_);
  return !has_hung_up_ && !std::ranges::all_of(channels_, &Channel::is_gone);
}

void Router::hang_up() {
  const std::scoped_lock lock(mutex_);
  has_hung_up_ = true;
  links_.close();
}

void Router::adopt(const wire::View& view) {
  view_ = view;
  if (!view.failure().empty()) return fail_all(view.failure());
  links_.follow(view);
  for (int place = 0; place < std::ssize(channels_); ++place) {
    Channel& channel = channels_[place];
    const wire::View::Copy& primary = view.places(place).primary();
    const std::scoped_lock lock(channel.mutex);
    channel.shares_link = count_primaries(view, primary.process()) > 1;
    if (channel.is_gone || std::exchange(channel.term, primary.since()) == primary.since())
      continue;
    latest_term_ = std::max(latest_term_.load(), primary.since());
    channel.link = links_.link_to(primary.process());
    channel.orphaned_at.reset();
    transmit(place, {});
    for (const Message& message : channel.kept) transmit(place, message);
  }
}

void Router::end_channel(int place, LinkEvent last) {
  Channel& channel = channels_[place];
  if (std::exchange(channel.is_gone, true)) return;
  const std::scoped_lock lock(channel.mutex);
  channel.kept.clear();
  last.link = place + 1;
  if (!std::exchange(channel.is_closed, true)) ready_.push_back(std::move(last));
}

void Router::fail_all(const std::string& failure) {
  for (int place = 0; place < std::ssize(channels_); ++place)
    end_channel(place, {.message = failure_message(failure)});
}

void Router::receive(Message message) {
  const wire::Route route = message.header.route();
  if (route.place() >= channels_.size()) return;
  Channel& channel = channels_[route.place()];
  {
    const std::scoped_lock lock(channel.mutex);
    if (route.term() != channel.term || route.sequence() != channel.received + 1) return;
    ++channel.received;
    std::erase_if(channel.kept, [&](const Message& kept) {
      return kept.header.route().sequence() <= route.received();
    });
    if (!route.closes() && !channel.is_closed)
      ready_.push_back({route.place() + 1, std::move(message)});
  }
  if (route.closes())
    end_channel(static_cast<int>(route.place()), {.reason = "closed the connection"});
}

void Router::take(LinkEvent event) {
  if (!links_.take(event) || !event.message) return;
  const wire::Header& header = event.message->header;
  if (header.has_route()) {
    receive(std::move(*event.message));
  } else if (header.has_failure()) {
    fail_all(header.failure());
  } else if (header.has_view() && header.view().folder() == view_.folder() &&
             header.view().number() > view_.number()) {
    adopt(header.view());
  }
}

// The pservers decide who has died. This is for when none of them can tell this trainer.
void Router::give_up_orphans() {
  const auto is_dead = [&](const wire::View::Process& process) {
    return !links_.condition_of(process.id()).death.empty();
  };
  const bool none_is_left = std::ranges::all_of(view_.processes(), is_dead);
  for (int place = 0; place < std::ssize(channels_); ++place) {
    const wire::View::Place& copies = view_.places(place);
    const ViewLinks::Condition primary = links_.condition_of(copies.primary().process());
    const std::string& death = primary.death;
    // However busy the backup is, it will come to the same verdict.
    const bool has_heir = primary.is_certain && copies.has_backup() &&
                          !is_dead(*find_process(view_, copies.backup().process()));
    std::optional<Seconds>& since = channels_[place].orphaned_at;
    since = death.empty() || has_heir ? std::nullopt : std::optional(since.value_or(now()));
    if (since && now() >= *since + (none_is_left ? 2 * kTick : patience_))
      end_channel(place, {.reason = death});
  }
}

std::optional<LinkEvent> Router::next(Seconds patience) {
  std::unique_lock lock(mutex_);
  while (ready_.empty()) {
    lock.unlock();
    std::optional<LinkEvent> event = network_->next(std::exchange(patience, 0));
    lock.lock();
    if (has_hung_up_) return std::nullopt;
    if (event) take(std::move(*event));
    if (event && !std::ranges::all_of(channels_, &Channel::is_gone)) continue;
    if (now() >= looked_at_ + kTick) {
      looked_at_ = now();
      give_up_orphans();
    }
    if (ready_.empty()) return std::nullopt;
  }
  LinkEvent event = std::move(ready_.front());
  ready_.pop_front();
  return event;
}

}  // namespace cleave
