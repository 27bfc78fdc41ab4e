// How a Copy serves the trainers, and feeds the other copies.
#include <algorithm>

#include "rpc/copies/copy.h"

namespace cleave {
namespace {

// The steps wait for a copy that has this much of the log still to replay.
constexpr int64_t kMostBacklogBytes = int64_t{1} << 30U;

}  // namespace

void Copy::take_from_trainer(Client client, Message message) {
  if (!is_primary_ || message.header.route().term() != term_) return;
  inbox_.push_back({Input::kMessage, client, std::move(message)});
}

void Copy::stop(const std::string& reason) {
  if (!is_primary_ || std::exchange(has_stopped_, true)) return;
  inbox_.push_back({.kind = Input::kStop, .reason = reason});
}

void Copy::keep_trainers(int count) {
  inbox_.push_back({.kind = Input::kResize, .client = static_cast<Client>(count)});
}

void Copy::take_ack(Link link, const wire::Ack& ack) {
  for (Follower& follower : followers_) {
    if (ack.term() != term_ || ack.since() != follower.copy.since() ||
        link != around_.peers->link_to(follower.copy.process())) {
      continue;
    }
    follower.acked = ack.record();
    follower.backlog_bytes = ack.backlog_bytes();
    if (ack.is_ready() && !follower.awaited_from) follower.awaited_from = records_;
    if (follower.is_joining && sender_) sender_->note_taken(ack.pieces());
  }
  release();
}

bool Copy::has_joined() const {
  return std::ranges::any_of(followers_, [](const Follower& follower) {
    return follower.is_joining && follower.awaited_from && follower.acked >= *follower.awaited_from;
  });
}

bool Copy::can_hand_over() const {
  return is_paused_ && serves_since_ && !pserver_.has_work() && !is_sending() &&
         !followers_.empty() && followers_[0].acked == records_;
}

void Copy::take_over() {
  while (is_behind()) catch_up();
  serves_since_ = around_.network->now();
  clock_offset_ = now_ - *serves_since_;
  pserver_.take_over();
}

void Copy::serve() {
  if (!is_primary_) return;
  if (!serves_since_) take_over();
  if (sender_ && sender_->is_done()) {
    if (!sender_->failure().empty()) throw Error(sender_->failure());
    sender_.reset();
  }
  // A table that spills cannot change under a snapshot.
  if (sender_ && around_.options.spill) return;
  pserver_.hold_work(sender_ != nullptr);
  const auto takes_input = [&] { return !is_paused_ || pserver_.has_work() || sender_; };
  while (!inbox_.empty() && takes_input()) {
    Input input = std::move(inbox_.front());
    inbox_.pop_front();
    const wire::Route& route = input.message.header.route();
    if (input.kind == Input::kMessage && route.sequence() == 0) {
      channels_.resume(input.client, route.received());
    } else if (input.kind != Input::kMessage || channels_.is_next(input.client, route)) {
      record(std::move(input));
    }
  }
  if (takes_input() && (around_.network->now() >= ticked_at_ + kTick || pserver_.has_outcome())) {
    ticked_at_ = around_.network->now();
    find_losses();
    record({});
  }
  if (is_paused_ && asked_at_ != records_) record({});
  release();
  send_state();
}

void Copy::find_losses() {
  const Seconds dead = around_.options.limits.dead;
  for (const Client client : channels_.open()) {
    std::string fate = around_.clients->fate_of(client);
    if (!around_.clients->knows(client) && ticked_at_ > serves_since_.value_or(0) + dead)
      fate = fmt::format("is dead: it has not come to the new primary in {:g} s", dead);
    if (!fate.empty()) record({.kind = Input::kLoss, .client = client, .reason = fate});
  }
}

Message Copy::log_for(const Follower& follower) const {
  Message message;
  wire::Log& log = *message.header.mutable_log();
  log.set_place(place_);
  log.set_term(term_);
  log.set_since(follower.copy.since());
  return message;
}

void Copy::record(Input input) {
  now_ = around_.network->now() + clock_offset_;
  if (followers_.empty()) return apply(input);
  const uint64_t sent = channels_.sent();
  const bool is_tick = input.kind == Input::kTick;
  const bool had_work = pserver_.has_work_for_all_copies();
  const uint64_t done = pserver_.work_done_for_all_copies();
  Archive archive;
  run(input, archive);
  // Brief work can begin and end in one record.
  const bool reads_files = had_work || pserver_.work_done_for_all_copies() != done;
  if (is_tick || channels_.sent() != sent) asked_at_ = records_;
  const std::vector<Value> values = std::move(archive).pack();
  for (Follower& follower : followers_) {
    if (!follower.has_state) continue;
    if (reads_files) follower.last_read_of_files = records_;
    Message message = log_for(follower);
    message.header.mutable_log()->set_record(records_);
    message.header.mutable_log()->set_wants_ack(asked_at_ == records_);
    message.header.mutable_log()->set_reads_files(reads_files);
    message.values = values;
    around_.network->send(around_.peers->link_to(follower.copy.process()), std::move(message));
  }
}

uint64_t Copy::safe_record() const {
  uint64_t safe = records_;
  for (const Follower& follower : followers_) {
    if (follower.awaited_from || follower.acked < follower.last_read_of_files)
      safe = std::min(safe, follower.acked);
  }
  return safe;
}

void Copy::release() {
  for (const Follower& follower : followers_) {
    if (follower.backlog_bytes > kMostBacklogBytes) return;
  }
  channels_.release(safe_record(), [&](Client client, Message message) {
    message.header.mutable_route()->set_place(place_);
    message.header.mutable_route()->set_term(term_);
    around_.network->send(around_.clients->link_of(client), std::move(message));
  });
}

void Copy::send_state() {
  if (followers_.empty() || followers_.back().has_state || sender_ || pserver_.has_work()) return;
  // A table has one snapshot at a time.
  if (pserver_.needs_snapshot()) return;
  pserver_.drop_snapshots();
  pserver_.hold_work(true);

  Follower& follower = followers_.back();
  follower.has_state = true;
  Archive state;
  transfer(state);
  sender_ = std::make_shared<RowSender>(std::exchange(tables_, {}), state,
                                        around_.options.pieces_under_way);
  Message message = log_for(follower);
  message.header.mutable_log()->set_state(records_);
  const wire::Log header = message.header.log();
  message.values = std::move(state).pack();
  const Link link = around_.peers->link_to(follower.copy.process());
  around_.network->send(link, std::move(message));
  around_.options.in_background([sender = sender_, network = around_.network, link, header] {
    sender->run(*network, link, header);
  });
}

}  // namespace cleave
