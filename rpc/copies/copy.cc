// What every copy does, and how one follows its primary.
#include "rpc/copies/copy.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace cleave {
namespace {

// A joining copy that has no more than so many records to replay will not hold the steps up.
constexpr size_t kNearlyCaughtUp = 64;

int64_t bytes_of(const Message& message) {
  int64_t bytes = 0;
  for (const Value& value : message.values) bytes += std::ssize(value.data.bytes());
  return bytes;
}

}  // namespace

Copy::Copy(Surroundings surroundings, int place, bool is_whole)
    : around_(std::move(surroundings)),
      place_(place),
      pserver_(*this, options_of_pserver(), *around_.registry),
      is_whole_(is_whole) {
  pserver_.hold_work(true);
}

PserverOptions Copy::options_of_pserver() {
  PserverOptions options = around_.options;
  // The first trainer tells it its place.
  options.index = 0;
  options.pservers = 1;
  options.rendezvous.clear();
  options.on_others_failure = [this] {
    if (serves_since_ && around_.options.on_others_failure) around_.options.on_others_failure();
  };
  options.tell_launcher = [this](const char* what, const char* whom, int number) {
    if (serves_since_) around_.options.tell_launcher(what, whom, number);
  };
  return options;
}

void Copy::follow(const wire::View::Place& place, ProcessId own) {
  const bool is_new_term = std::exchange(term_, place.primary().since()) != term_;
  is_primary_ = place.primary().process() == own;
  since_ = (place.joining().process() == own ? place.joining() : place.backup()).since();
  if (is_new_term) {
    followers_.clear();
    inbox_.clear();
    channels_.begin_term();
    is_paused_ = has_stopped_ = false;
    if (std::exchange(serves_since_, std::nullopt)) {
      pserver_.step_down();
      received_ = records_;
    }
  }
  std::vector<Follower> followers;
  for (const wire::View::Copy* copy : {&place.backup(), &place.joining()}) {
    if (!is_primary_ || copy->process() == 0) continue;
    const auto known = std::ranges::find_if(followers_, [&](const Follower& follower) {
      return follower.copy.process() == copy->process() && follower.copy.since() == copy->since();
    });
    const bool is_joining = copy == &place.joining();
    if (known != followers_.end()) {
      followers.emplace_back(*known).is_joining = is_joining;
    } else if (is_joining) {
      followers.push_back({.copy = *copy, .is_joining = true});
    } else {
      // It began with this one, or has handed over to it.
      followers.push_back(
          {.copy = *copy, .has_state = true, .awaited_from = 0, .acked = received_});
    }
  }
  followers_ = std::move(followers);
  if (sender_ && std::ranges::none_of(followers_, [](const Follower& follower) {
        return follower.is_joining && follower.has_state;
      })) {
    sender_->cancel();
  }
}

void Copy::retire() {
  if (sender_) sender_->cancel();
  pserver_.hold_work(true);
}

void Copy::send(Link link, Message message) { channels_.send(link, std::move(message), records_); }

LinkHealth Copy::health(Link link) {
  LinkHealth health = around_.network->health(around_.clients->link_of(link));
  pserver_.tape().note(health.connected, health.silence);
  return health;
}

void Copy::report(const std::string& line) {
  if (serves_since_) around_.network->report(line);
}

void Copy::apply(Input& input) {
  ++records_;
  const wire::Route route = input.message.header.route();
  input.message.header.clear_route();
  if (input.kind == Input::kStop) pserver_.stop(input.reason);
  if (input.kind == Input::kResize) pserver_.keep_trainers(static_cast<int>(input.client));
  const bool is_heard = input.kind == Input::kMessage && channels_.take(input.client, route);
  if (is_heard && !route.closes()) {
    pserver_.handle({input.client, std::move(input.message)});
  } else if (is_heard || input.kind == Input::kLoss) {
    pserver_.handle(
        {.link = input.client, .reason = is_heard ? "closed the connection" : input.reason});
    channels_.close(input.client, records_);
    if (!is_heard) channels_.drop_kept(input.client);
  }
  pserver_.tick();
  if (!failed_at_ && !pserver_.failure().empty()) failed_at_ = records_;
}

void Copy::run(Input& input, Archive& record) {
  record(now_, input.kind, input.client, input.message, input.reason);
  pserver_.tape().set(&record);
  const absl::Cleanup end_of_record = [&] { pserver_.tape().set(nullptr); };
  apply(input);
  const std::pair own(channels_.sent(), pserver_.failure().empty());
  std::pair primarys = own;
  record(primarys);
  if (own == primarys) return;
  fail("its copy of pserver {} has come to differ from the primary{}{}", place_,
       own.second ? "" : ": ", pserver_.failure());
}

void Copy::transfer(Archive& state) {
  state(now_, records_, channels_, pserver_);
  tables_ = pserver_.tables();
}

void Copy::take_log(Link link, Message message) {
  const wire::Log& log = message.header.log();
  if (is_primary_ || log.term() != term_ || log.since() != since_) return;
  primary_ = link;
  if (log.has_state()) received_ = log.state();
  if (!log.has_record()) return pieces_.push_back(std::move(message));
  if (log.record() != ++received_) fail("its copy of pserver {} has missed a record", place_);
  if (log.reads_files()) to_replay_.push_back(received_);
  const bool wants_ack = log.wants_ack();
  backlog_bytes_ += bytes_of(message);
  log_.push_back(std::move(message));
  if (wants_ack) acknowledge();
}

void Copy::acknowledge() {
  Message message;
  wire::Ack& ack = *message.header.mutable_ack();
  ack.set_place(place_);
  ack.set_term(term_);
  ack.set_since(since_);
  ack.set_record(to_replay_.empty() ? received_ : to_replay_.front() - 1);
  ack.set_pieces(pieces_taken_);
  ack.set_backlog_bytes(backlog_bytes_);
  // Without a link from a trainer, it could not tell whether that one is dead or only busy.
  ack.set_is_ready(is_whole_ && log_.size() <= kNearlyCaughtUp &&
                   std::ranges::all_of(channels_.open(), [&](Client client) {
                     return around_.clients->knows(client);
                   }));
  around_.network->send(primary_, std::move(message));
}

void Copy::take_piece(Message piece) {
  const wire::Log& log = piece.header.log();
  if (is_whole_) fail("its copy of pserver {} is whole already", place_);
  if (log.has_state()) {
    Archive state(std::move(piece.values));
    transfer(state);
    begin_rows(tables_, state);
  } else if (log.has_rows()) {
    take_rows(*tables_.at(log.rows()), piece.values);
    ++pieces_taken_;
  } else {
    for (Table* table : std::exchange(tables_, {})) table->end_restore();
    is_whole_ = true;
  }
  acknowledge();
}

bool Copy::is_far_behind() const {
  return is_behind() && (log_.size() > kNearlyCaughtUp / 2 || !to_replay_.empty());
}

void Copy::catch_up() {
  if (!is_behind()) return;
  std::deque<Message>& queue = pieces_.empty() ? log_ : pieces_;
  Message message = std::move(queue.front());
  queue.pop_front();
  if (&queue == &pieces_) return take_piece(std::move(message));
  backlog_bytes_ -= bytes_of(message);
  Archive record(std::move(message.values));
  Input input;
  run(input, record);
  if (to_replay_.empty() || to_replay_.front() != records_) return;
  to_replay_.pop_front();
  acknowledge();
}

}  // namespace cleave
