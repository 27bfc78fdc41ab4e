#include "rpc/client/session.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "framework/base/error.h"
#include "framework/runtime/interrupt.h"
#include "rpc/cluster/coordinator.h"
#include "rpc/wire/changes.h"

namespace cleave {
namespace {

bool& is_in_wait() {
  thread_local bool in_wait = false;
  return in_wait;
}

}  // namespace

struct Session::Wait {
  std::span<const Ticket> tickets;
  const std::string* call;
  Seconds progress_at;
  Seconds probed_at;
  Seconds reported_at;
};

Session::Session(Network& network, SessionOptions options)
    : network_(&network), options_(std::move(options)) {
  if (options_.pservers.empty()) {
    add_pserver(options_.rendezvous);
    Message request;
    request.as_request().mutable_locate();
    const std::array ticket{post(Coordinator::kPserver, std::move(request))};
    for (const Message& reply : ask_at_start(ticket, "the rendezvous")) {
      const auto& addresses = reply.header.reply().located().addresses();
      for (int i = 1; i < addresses.size(); ++i) add_pserver(addresses[i]);
    }
  }
  for (const std::string& address : options_.pservers) add_pserver(address);
  if (!options_.views.empty()) follow_views();

  std::vector<Ticket> tickets;
  for (int pserver = 0; pserver < pservers(); ++pserver) {
    Message request;
    wire::Hello& hello = *request.as_request().mutable_hello();
    hello.set_rank(options_.rank);
    hello.set_trainers(options_.trainers);
    hello.set_incarnation(options_.incarnation);
    hello.set_pserver(pserver);
    hello.set_pservers(pservers());
    tickets.push_back(post(pserver, std::move(request)));
  }
  ask_at_start(tickets, "joining the job");
  if (!router_ || options_.single_threaded) return;
  // What this trainer has sent must reach a new primary even while it waits for nothing. The thread
  // polls, since one that waits would be the one to read the replies to the steps.
  follower_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
      std::unique_lock lock(mutex_);
      if (!ended_.empty()) return;
      while (!reading_ && read_event(lock, 0)) {
      }
    }
  });
}

std::vector<Message> Session::ask_at_start(std::span<const Ticket> tickets,
                                           const std::string& call) {
  std::vector<Message> replies;
  // One by one, so that a refusal does not wait for a pserver that is missing.
  for (const Ticket& ticket : tickets) {
    const wire::Reply& reply = replies.emplace_back(wait({&ticket, 1}, call)[0]).header.reply();
    if (first_view_ && options_.views.empty())
      abort_and_throw(fmt::format(
          "the trainers differ in copies or max_pservers: trainer {} has neither", rank()));
    if (first_view_ && !router_) return {};
    if (reply.status() == wire::OK) continue;
    abort_and_throw(
        fmt::format("{} refused trainer {}: {}", name_of(ticket.pserver), rank(), reply.error()));
  }
  return replies;
}

void Session::found_job() {
  if (pservers() < options_.copies)
    abort_and_throw("copies=2 needs two pservers or more, but the job has one");
  Message request;
  wire::View& view = *request.as_request().mutable_found();
  view.set_folder(options_.views);
  view.set_copies(options_.copies);
  while (view.places_size() < std::max(options_.places, pservers())) view.add_places();
  std::vector<Ticket> tickets(pservers());
  for (int pserver = 0; Ticket& ticket : tickets) ticket = post(pserver++, request);
  for (int pserver = 0; const Message& reply : ask_at_start(tickets, "joining the job")) {
    wire::View::Process& process = *view.add_processes();
    process.set_id(reply.header.reply().process());
    process.set_address(pservers_[pserver].address);
    if (pserver++ == 0 || !options_.pservers.empty()) view.add_doors(process.address());
  }
  if (!first_view_)
    ask_at_start(std::array{post(Coordinator::kPserver, request)}, "joining the job");
}

void Session::follow_views() {
  if (!first_view_) found_job();
  if (!first_view_) abort_and_throw("the pservers have given no view");
  check_view(*first_view_);
  if (std::cmp_not_equal(first_view_->copies(), options_.copies)) {
    abort_and_throw(fmt::format("the trainers differ in copies: trainer {} has {}, and the job {}",
                                rank(), options_.copies, first_view_->copies()));
  }
  wire::Attach own;
  own.set_client(options_.incarnation | 1U);
  own.set_trainers(options_.trainers);
  Network* const outer = network_;
  network_ = &router_.emplace(*outer, *first_view_, own, options_.limits);
  for (const Peer& pserver : std::exchange(pservers_, {})) outer->close(pserver.link);
  pserver_on_.clear();
  replies_.clear();
  for (int place = 0; place < first_view_->places_size(); ++place) add_pserver("");
}

void Session::add_pserver(const std::string& address) {
  pservers_.push_back({.address = address, .link = network_->connect(address)});
  pserver_on_[pservers_.back().link] = pservers() - 1;
}

std::string Session::name_of(int pserver) const {
  if (options_.embedded) return fmt::format("pserver {}", pserver);
  const wire::View view = router_ ? router_->view() : wire::View();
  const std::string name =
      fmt::format("pserver {} ({})", pserver,
                  router_ ? find_process(view, view.places(pserver).primary().process())->address()
                          : pservers_[pserver].address);
  return options_.colocated ? fmt::format("trainer {} with {}", pserver, name) : name;
}

bool Session::is_open() const {
  const std::scoped_lock lock(mutex_);
  return ended_.empty();
}

uint64_t Session::number_plan() {
  const std::scoped_lock lock(mutex_);
  return plans_++;
}

int64_t Session::failovers() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count_if(
             changes_.changes(),
             [](const wire::Change& change) { return !change.returns() && !change.is_planned(); }) +
         (router_ ? router_->view().failovers() : 0);
}

void Session::share_changes(const wire::Changes& changes) {
  const std::scoped_lock lock(mutex_);
  add_changes(changes);
}

void Session::add_changes(const wire::Changes& changes) {
  Message news;
  for (const wire::Change& change : changes.changes()) {
    if (add_change(changes_, change)) *news.header.mutable_changes()->add_changes() = change;
  }
  if (!news.header.has_changes()) return;
  for (const Peer& pserver : pservers_) network_->send(pserver.link, news);
}

uint64_t Session::count_changes() const {
  const std::scoped_lock lock(mutex_);
  return changes_.changes_size();
}

bool Session::has_lost(uint64_t incarnation) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(changes_.changes(), [&](const wire::Change& change) {
    return change.incarnation() == incarnation && !change.returns();
  });
}

void Session::pause(Seconds duration) {
  check_interrupt();
  std::unique_lock lock(mutex_);
  read_event(lock, duration);
}

void Session::throw_if_ended() const {
  if (!ended_.empty()) throw Error(ended_);
}

Session::Ticket Session::post(int pserver, Message request) {
  std::unique_lock lock(mutex_);
  throw_if_ended();
  if (pserver >= pservers())
    fail("the job has {} pservers, and no pserver {}", pservers(), pserver);
  const Ticket ticket{pserver, ++last_id_};
  request.as_request().set_id(ticket.id);
  const Link link = pservers_[pserver].link;
  lock.unlock();
  network_->send(link, std::move(request));
  return ticket;
}

void Session::tell(int pserver, Message message) {
  network_->send(pservers_.at(pserver).link, std::move(message));
}

void Session::send_ahead(int pserver, Message values) {
  network_->send_ahead(pservers_.at(pserver).link, std::move(values));
}

void Session::tell_all(const Message& request) {
  const std::scoped_lock lock(mutex_);
  for (const Peer& pserver : pservers_) network_->send(pserver.link, request);
}

std::vector<Message> Session::wait(std::span<const Ticket> tickets, const std::string& call,
                                   const std::function<void()>& meanwhile) {
  const Seconds start = network_->now();
  Wait wait{tickets, &call, start, start, start};
  Seconds checked_at = start;
  std::unique_lock lock(mutex_);
  auto is_owed_any = [&, answered = size_t{0}]() mutable {
    while (answered < tickets.size() && replies_.contains(tickets[answered].id)) ++answered;
    return answered < tickets.size();
  };
  while (is_owed_any()) {
    throw_if_ended();
    read_event(lock, kTick);
    if (network_->now() < checked_at + kTick) continue;
    checked_at = network_->now();
    if (is_owed_any()) watch(wait);
    if (options_.embedded) continue;
    lock.unlock();
    try {
      is_in_wait() = true;
      check_interrupt();
      is_in_wait() = false;
    } catch (...) {
      is_in_wait() = false;
      abort(fmt::format("trainer {} was interrupted in {}", rank(), call));
      throw;
    }
    if (meanwhile) meanwhile();
    lock.lock();
  }
  std::vector<Message> replies;
  replies.reserve(tickets.size());
  for (const Ticket& ticket : tickets)
    replies.push_back(std::move(replies_.extract(ticket.id).mapped()));
  return replies;
}

bool Session::has_replies(std::span<const Ticket> tickets) {
  std::unique_lock lock(mutex_);
  const auto is_answered = [&](const Ticket& ticket) { return replies_.contains(ticket.id); };
  while (!std::ranges::all_of(tickets, is_answered)) {
    throw_if_ended();
    if (!read_event(lock, 0)) return false;
  }
  return true;
}

void Session::check_not_in_wait() {
  if (!is_in_wait()) return;
  fail(
      "a signal handler cannot use the job while one of its calls waits: call stop, and do the "
      "rest once train has returned");
}

// One waiting thread reads for all.
bool Session::read_event(std::unique_lock<std::mutex>& lock, Seconds patience) {
  if (reading_) {
    has_read_.wait_for(lock, std::chrono::duration<Seconds>(patience));
    return false;
  }
  reading_ = true;
  lock.unlock();
  std::optional<LinkEvent> event = network_->next(patience);
  lock.lock();
  reading_ = false;
  if (event) take(std::move(*event));
  has_read_.notify_all();
  return event.has_value();
}

void Session::take(LinkEvent event) {
  const auto found = pserver_on_.find(event.link);
  if (found == pserver_on_.end()) return;
  const int number = found->second;
  Peer* pserver = &pservers_[number];
  // That pserver has already decided whether the job can go on without this trainer.
  if (event.loss == LinkLoss::kForgotten && ended_.empty()) {
    options_.on_parting(false);
    return end(fmt::format("{} {}", name_of(number), event.reason), Ending::kExpulsion);
  }
  if (!event.message || event.message->header.has_failure()) {
    if (ended_.empty()) note_others_failure();
    end(event.message ? event.message->header.failure()
                      : fmt::format("{} {}", name_of(number), event.reason));
    return;
  }
  const wire::Header& header = event.message->header;
  if (header.has_view()) {
    first_view_ = header.view();
    // It answers all that was asked, since some of the other addresses may be of dead processes.
    for (uint64_t id = 1; id <= last_id_; ++id) replies_.try_emplace(id);
  } else if (header.has_changes()) {
    add_changes(header.changes());
  } else if (header.has_expelled()) {
    options_.on_parting(std::ranges::any_of(changes_.changes(), [&](const wire::Change& change) {
      return change.incarnation() == incarnation() && change.is_planned();
    }));
    end(header.expelled(), Ending::kExpulsion);
  } else if (header.has_warning()) {
    network_->report(fmt::format("trainer {} is told: {}", rank(), header.warning()));
  } else if (const uint64_t id = header.reply().id(); id == 0 || id != pserver->probe) {
    // At once, since another pserver may still be waiting for a trainer that is lost.
    if (header.reply().has_changes()) add_changes(header.reply().changes());
    if (id != 0) replies_[id] = std::move(*event.message);
    pserver->notice.clear();
  } else {
    pserver->probe = 0;
    if (id != pserver->late_probe) pserver->late_probe = 0;
    pserver->notice = header.reply().report().text();
    pserver->progress_at = network_->now() - header.reply().report().idle_seconds();
  }
}

// Limits count from the job's last progress, which only the pservers know.
void Session::watch(Wait& wait) {
  const Seconds now = network_->now();
  const TimeLimits& limits = options_.limits;
  const bool probes = now - wait.probed_at >= std::min({limits.stall / 4, limits.timeout / 4, 5.0});
  if (probes) wait.probed_at = now;
  for (const Ticket& ticket : wait.tickets) {
    if (replies_.contains(ticket.id)) continue;
    wait.progress_at = std::max(wait.progress_at, pservers_[ticket.pserver].progress_at);
  }
  // All are asked, since one that owes this trainer nothing may hold up the trainer that it awaits.
  for (Peer& pserver : pservers_) {
    if (!probes) break;
    if (pserver.probe != 0) {
      pserver.late_probe = pserver.probe;
      continue;
    }
    Message probe;
    probe.as_request().mutable_probe();
    probe.as_request().set_id(pserver.probe = ++last_id_);
    network_->send(pserver.link, std::move(probe));
  }
  const Seconds idle = now - wait.progress_at;
  if (idle >= limits.timeout && !options_.embedded) {
    end(fmt::format("trainer {} gave up in {} after {:g} s without progress{}", rank(), *wait.call,
                    limits.timeout, describe(wait)));
  } else if (std::min(idle, now - wait.reported_at) >= limits.stall) {
    wait.reported_at = now;
    network_->report(fmt::format("trainer {} has waited {:.0f} s in {}{}", rank(), idle, *wait.call,
                                 describe(wait)));
  }
}

std::string Session::describe(const Wait& wait) const {
  std::string text;
  for (int number = 0; number < pservers(); ++number) {
    const Peer& pserver = pservers_[number];
    const LinkHealth health = network_->health(pserver.link);
    const bool is_late = pserver.late_probe != 0;
    const bool owes = std::ranges::any_of(wait.tickets, [&](const Ticket& ticket) {
      return ticket.pserver == number && !replies_.contains(ticket.id);
    });
    if (!owes && health.connected && !is_late && pserver.notice.empty()) continue;
    text += "\n  " + name_of(number);
    if (!health.ever_connected) {
      text += " never came";
    } else if (!health.connected) {
      text += fmt::format(" has been silent for {:.1f} s and may be dead", health.silence);
    } else {
      text += pserver.notice.empty() || is_late ? " is alive but slow" : ": " + pserver.notice;
    }
    if (!health.last_error.empty()) text += fmt::format(" ({})", health.last_error);
    if (!pserver.notice.empty() && (is_late || !health.connected)) {
      text += "; it last said: " + pserver.notice;
    }
  }
  return text;
}

void Session::end(const std::string& cause, Ending ending) {
  if (!ended_.empty()) return;
  ended_ = cause.empty() ? "the job failed" : cause;
  Message last = failure_message(ended_);
  if (ending == Ending::kGoodbye) last.header.mutable_goodbye();
  for (const Peer& pserver : pservers_) {
    if (ending != Ending::kExpulsion) network_->send(pserver.link, last);
    network_->close(pserver.link);
  }
  if (router_ && ending != Ending::kGoodbye) router_->hang_up();
}

void Session::report(const std::string& text) const {
  network_->report(fmt::format("trainer {}: {}", rank(), text));
}

void Session::abort(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  end(cause);
}

void Session::abort_and_throw(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  end(cause);
  throw Error(ended_);
}

void Session::withdraw(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (ended_.empty()) options_.on_parting(true);
  end(cause, Ending::kExpulsion);
  throw Error(ended_);
}

void Session::leave() {
  std::unique_lock lock(mutex_);
  end("this process has left the job", Ending::kGoodbye);
  if (!router_) return;
  // A primary that dies now leaves the goodbye to its backup.
  const Seconds deadline = network_->now() + options_.limits.dead;
  while (router_->has_channels() && network_->now() < deadline) read_event(lock, kTick);
  router_->hang_up();
}

}  // namespace cleave
