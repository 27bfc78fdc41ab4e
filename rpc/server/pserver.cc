#include "rpc/server/pserver.h"

#include <fmt/format.h>

#include <algorithm>

namespace cleave {
namespace {

wire::Registration registration_of(const PserverOptions& options) {
  wire::Registration registration;
  registration.set_pserver(options.index);
  // Trainers that run the programs themselves have all the addresses.
  registration.set_pservers(options.program && options.is_coordinator() ? 1 : options.pservers);
  registration.set_address(options.address);
  return registration;
}

}  // namespace

Pserver::Pserver(Network& network, PserverOptions options, const OpRegistry& registry)
    : network_(&network),
      options_(std::move(options)),
      registry_(&registry),
      knows_place_(options_.knows_place()),
      members_(network),
      coordinator_(network, options_.rendezvous, registration_of(options_)),
      progress_at_(network.now()),
      reported_at_(progress_at_) {}

void Pserver::handle(LinkEvent event) {
  spills_ = tape_.observe([&] { return spill_ != nullptr; });
  must_defer(event) ? defer(std::move(event)) : accept(std::move(event));
  collect_work();
}

void Pserver::accept(LinkEvent event) {
  if (!event.message) {
    std::erase_if(held_, [&](const Held& held) { return held.event.link == event.link; });
  }
  held_.push_back({std::move(event), network_->now()});
  release_held();
}

bool Pserver::must_wait(const Held& held) const {
  if (ended_ || !held.event.message) return false;
  const wire::Header& header = held.event.message->header;
  // A spare can join only if the first trainer founds a job with views.
  if (header.has_registration()) return is_spare(header.registration()) && is_unused();
  // They are sent only once, and before its hello is taken the sender is no trainer.
  if (header.has_changes()) {
    return std::ranges::any_of(held_, [&](const Held& other) {
      return other.event.link == held.event.link && other.event.message &&
             other.event.message->header.request().has_hello();
    });
  }
  const wire::Request& request = header.request();
  // Only a few missed heartbeats tell a restart after a power cut from a second claim to a rank.
  if (request.has_hello() && std::cmp_less(request.hello().rank(), members_.size())) {
    const auto rank = static_cast<int>(request.hello().rank());
    const Seconds patience = (0.4 * std::min(options_.limits.dead, 10.0)) + (4 * kTick);
    return members_.state(rank) == MemberState::kPresent && goes_on_without(rank) &&
           network_->health(members_.link(rank)).connected &&
           network_->now() < held.since + patience;
  }
  // Most file work is brief, and the report is whole after it.
  if (request.has_status()) return work_ && network_->now() < held.since + (2 * kTick);
  if (!request.has_join() && !request.has_leave_if_saved()) return false;
  if (is_busy(request.plan())) return true;
  const std::optional<int> rank = members_.rank_on(held.event.link);
  const auto found = plans_.find(request.plan());
  if (!rank || found == plans_.end()) return false;
  ServedPlan& plan = *found->second;
  // Its pushes would fall into the middle of a save or a load.
  if (request.has_join()) return plan.has_lost(*rank) && plan.has_leader();
  // It must not leave the last save to a trainer that may be dead.
  for (int other = 0; plan.ledger().unsaved && other < members_.size(); ++other) {
    if (plan.has_member(other) && !network_->health(members_.link(other)).connected) return true;
  }
  return false;
}

void Pserver::release_held() {
  while (true) {
    const auto due = std::ranges::find_if(held_, [&](const Held& one) { return !must_wait(one); });
    if (due == held_.end()) return;
    LinkEvent event = std::move(due->event);
    held_.erase(due);
    take(std::move(event));
  }
}

void Pserver::take(LinkEvent event) {
  if (ended_) {
    if (!failure_.empty()) network_->send(event.link, failure_message(failure_));
    network_->close(event.link);
    if (!event.message || !event.message->header.request().has_hello()) return;
    // A replacement is none of the latecomers.
    const uint32_t rank = event.message->header.request().hello().rank();
    if (std::cmp_less(rank, members_.size()) &&
        members_.state(static_cast<int>(rank)) == MemberState::kAwaited) {
      members_.give_up(static_cast<int>(rank), MemberState::kLost);
      --latecomers_;
    }
    return;
  }
  guarded(event.link, [&] {
    event.message ? dispatch(event.link, std::move(*event.message))
                  : on_lost(event.link, event.reason);
  });
}

void Pserver::guarded(Link link, absl::FunctionRef<void()> action) {
  try {
    action();
    advance();
  } catch (const JobMismatch& error) {
    network_->send(link, failure_message(error.what()));
    network_->close(link);
    end(error.what());
    --latecomers_;
  } catch (const std::exception& error) {
    end(fmt::format("{}: {}", name(), error.what()));
  }
}

void Pserver::dispatch(Link link, Message message) {
  const wire::Header& header = message.header;
  const std::optional<int> rank = members_.rank_on(link);
  if (header.has_request()) {
    serve(link, std::move(message));
  } else if (header.has_failure()) {
    const std::string cause = header.failure().empty() ? "the job failed" : header.failure();
    if (rank) {
      on_failure(*rank, cause);
    } else if (coordinator_.joins_pservers(link)) {
      follow(cause);
    }
  } else if (header.has_changes() && rank) {
    take_changes(header.changes());
  } else if (header.has_goodbye() && rank) {
    const bool never_took_part = std::ranges::any_of(plans_, [&](const auto& at) {
      return at.second->is_sync() && (at.second->is_returning(*rank) || at.second->has_lost(*rank));
    });
    members_.give_up(*rank, never_took_part ? MemberState::kLost : MemberState::kLeft);
    for_each_plan([&](ServedPlan& plan) { plan.leave(*rank); });
    progress_at_ = network_->now();
  } else if (header.has_expect() && rank) {
    expect(*rank, message);
  } else if (header.has_registration()) {
    try {
      coordinator_.add(link, header.registration());
      progress_at_ = network_->now();
    } catch (const Error& error) {
      network_->send(link, failure_message(fmt::format("{} refused: {}", name(), error.what())));
      network_->close(link);
    }
  }
}

void Pserver::answer_or_refuse(Link link, uint64_t id,
                               absl::FunctionRef<bool(Message& reply)> fill) {
  Message reply;
  try {
    if (!fill(reply)) return;
  } catch (const StateLost&) {
    throw;
  } catch (const JobMismatch&) {
    throw;
  } catch (const std::exception& error) {
    reply.values.clear();
    refuse(reply.as_reply(), error.what());
  }
  reply.as_reply().set_id(id);
  network_->send(link, std::move(reply));
}

void Pserver::serve(Link link, Message request) {
  const wire::Request& header = request.header.request();
  answer_or_refuse(link, header.id(), [&](Message& reply) {
    if (header.has_locate()) {
      coordinator_.locate(link, header.id());
      return false;
    }
    if (header.has_status()) {
      reply.as_reply().mutable_report()->set_text(describe_status());
    } else if (header.has_resize()) {
      reply.as_reply().mutable_report()->set_text(resize(header.resize()));
    } else if (header.has_probe()) {
      reply.as_reply().mutable_report()->set_text(describe_wait());
      reply.as_reply().mutable_report()->set_idle_seconds(network_->now() - progress_at_);
    } else if (header.has_hello()) {
      admit(link, header.hello());
    } else if (const std::optional<int> rank = members_.rank_on(link)) {
      // A trainer that waits to return asks again and again, also while the job is stuck.
      const bool is_progress = !header.has_rejoin();
      const bool answered = serve_trainer(*rank, request, reply);
      if (is_progress) progress_at_ = network_->now();
      return answered;
    } else {
      fail("only a trainer of the job can ask that");
    }
    return true;
  });
}

ServedPlan& Pserver::plan_of(int rank, uint64_t number) {
  const auto plan = plans_.find(number);
  if (plan == plans_.end() || !plan->second->has_member(rank)) {
    fail("trainer {} has not joined plan {}", rank, number);
  }
  changed_.insert(number);
  return *plan->second;
}

bool Pserver::serve_trainer(int rank, Message& request, Message& reply) {
  const wire::Request& header = request.header.request();
  if (header.has_join()) {
    join(rank, request, reply);
    return true;
  }
  if (header.serving().has_read()) {
    reply.values.emplace_back(served_tables_.read(header.serving(), request.values));
    return true;
  }
  if (header.has_serving()) {
    change_served_tables(rank, std::move(request));
    return false;
  }
  ServedPlan& plan = plan_of(rank, header.plan());
  if (!header.exchange().pushes().empty()) {
    members_.note_push(rank);
  } else if (plan.is_coordinator() &&
             std::cmp_greater_equal(header.changes(),
                                    plan.is_sync() ? changes_.changes_size() : 0)) {
    for (const wire::Position& position : header.positions()) {
      if (position.deal() != 0) plan.ledger().passes.record(position);
    }
  }
  if (header.barrier().last()) stop_with(header.barrier().call());
  if (header.has_exchange() || header.has_barrier() || header.has_combine() || header.has_mend()) {
    post(rank, std::move(request));
    return false;
  }
  if (header.has_command() || header.has_query()) {
    command(rank, std::move(request));
    return false;
  }
  if (header.has_leave()) {
    plan.leave(rank);
  } else if (header.has_stop()) {
    plan.stop(rank);
  } else if (header.has_leave_if_saved()) {
    reply.as_reply().set_yes(plan.leave_if_saved(rank, header.leave_if_saved()));
  } else if (header.has_halt()) {
    plan.halt(header.halt());
  } else if (header.has_rejoin()) {
    *reply.as_reply().mutable_rejoined() = plan.rejoin(rank, header.rejoin());
  } else if (header.has_drain()) {
    Leaver& leaver = leavers_.try_emplace(rank, header.drain(), network_->now()).first->second;
    leaver.request = header.id();
    return false;
  } else {
    fail("the request is of no known kind");
  }
  plan.fill(*reply.as_reply().mutable_progress());
  return true;
}

void Pserver::on_failure(int rank, const std::string& cause) {
  const auto is_in_use = [&](const auto& at) { return at.second->has_member(rank); };
  const auto may_save = [](const auto& at) {
    return at.second->saves() && at.second->has_members();
  };
  if (members_.is_newcomer(rank) && can_lose(rank)) {
    lose(rank, "could not return: " + cause);
  } else if (members_.count(MemberState::kAwaited) == 0 &&
             std::ranges::none_of(plans_, is_in_use) && std::ranges::any_of(plans_, may_save)) {
    // It had closed, and left the last save to the others.
    stop_with(cause);
    stop_is_failure_ = true;
    members_.give_up(rank, MemberState::kLeft);
    for_each_plan([&](ServedPlan& plan) { plan.leave(rank); });
  } else {
    follow(cause);
  }
}

void Pserver::on_lost(Link link, const std::string& reason) {
  const std::string coordinator = coordinator_.forget(link);
  if (!coordinator.empty() && members_.size() == 0) follow(coordinator + " " + reason);
  const std::optional<int> rank = members_.rank_on(link);
  if (!rank) return;
  if (can_lose(*rank)) {
    lose(*rank, reason);
  } else {
    follow(fmt::format("trainer {} {}", *rank, reason));
  }
}

void Pserver::for_each_plan(absl::FunctionRef<void(ServedPlan& plan)> change) {
  for (const auto& [number, plan] : plans_) {
    change(*plan);
    changed_.insert(number);
  }
}

bool Pserver::owes_a_save() const {
  return std::ranges::any_of(plans_, [](const auto& at) { return at.second->owes_a_save(); });
}

void Pserver::advance() {
  if (ended_) return;
  for (auto at = changed_.begin(); at != changed_.end();) {
    const uint64_t number = *at;
    if (is_busy(number)) {
      ++at;
      continue;
    }
    at = changed_.erase(at);
    plans_.at(number)->advance();
    if (!plans_.at(number)->is_over() || is_in_work(number)) continue;
    plans_.erase(number);
    count_table_bytes(number);
  }
  if (!work_ && members_.size() > 0 &&
      members_.count(MemberState::kAwaited) + members_.count(MemberState::kPresent) == 0) {
    if (owes_a_save()) end("the job's last trainer was lost before it had saved");
    stop_is_failure_ ? follow(stop_reason_) : end("");
  }
}

// A trainer that waits reports and times out by itself. What is left is a job that never starts.
void Pserver::tick() {
  spills_ = tape_.observe([&] { return spill_ != nullptr; });
  collect_work();
  const Seconds now = network_->now();
  // A last save gets more time once it is written.
  if (stop_at_ && now >= *stop_at_ && !work_) end(stop_reason_);
  release_held();
  if (now < looked_at_ + (kTick / 2)) return;
  looked_at_ = now;
  guarded(0, [&] {
    for (const auto& [number, plan] : plans_) {
      if (plan->is_save_due()) changed_.insert(number);
    }
    if (ended_ || work_) return;
    give_up_the_silent();
    decide_on_drains();
  });
  const bool starting = members_.size() == 0 || members_.count(MemberState::kAwaited) > 0;
  if (ended_ || !starting || options_.embedded) return;
  const Seconds idle = now - progress_at_;
  if (idle >= options_.limits.timeout) {
    end(fmt::format("{} gave up after {:g} s without progress: {}", name(), options_.limits.timeout,
                    describe_wait()));
  } else if (std::min(idle, now - reported_at_) >= options_.limits.stall) {
    reported_at_ = now;
    network_->report(fmt::format("{} has waited {:.0f} s: {}", name(), idle, describe_wait()));
  }
}

void Pserver::stop(const std::string& reason) {
  // The trainers that then save and fail only pass this on.
  if (!stop_at_) options_.on_others_failure = nullptr;
  stop_with(fmt::format("{} {}", name(), reason));
}

void Pserver::stop_with(const std::string& failure) {
  if (stop_at_) return;
  stop_reason_ = failure;
  stop_at_ = network_->now();
  for (const auto& [number, plan] : plans_) {
    plan->halt(stop_reason_);
    if (plan->saves()) stop_at_ = network_->now() + std::max(kGrace, options_.limits.dead);
  }
}

// Trainers that are still starting would otherwise wait for a pserver that has been and gone.
bool Pserver::ended() const {
  return ended_ && !work_ && (latecomers_ <= 0 || network_->now() >= stop_at_.value_or(0));
}

void Pserver::follow(const std::string& failure) {
  if (!ended_ && options_.on_others_failure) options_.on_others_failure();
  end(failure);
}

// The next job may start while this process still tells the others.
void Pserver::give_up_folders() {
  for (const auto& [number, plan] : plans_) plan->ledger().give_up_folder();
}

void Pserver::end(const std::string& failure) {
  if (std::exchange(ended_, true)) return;
  failure_ = failure;
  if (stop_at_ && options_.is_coordinator() && !work_ && !owes_a_save())
    options_.tell_launcher("saved", "pserver", options_.index);
  if (!work_) give_up_folders();
  if (!stop_at_) {
    stop_at_ = network_->now() + kGrace;
    // Before the first trainer has come, their number is not known.
    latecomers_ = members_.size() == 0 ? int{kMaxProcesses} : members_.count(MemberState::kAwaited);
  }
  if (!failure.empty()) members_.send_to_all(failure_message(failure));
  for (int rank = 0; rank < members_.size(); ++rank) network_->close(members_.link(rank));
  coordinator_.dismiss(failure);
}

}  // namespace cleave
