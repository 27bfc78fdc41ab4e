#include "rpc/protocol/host.h"

#include <fmt/format.h>

#include <algorithm>

#include "framework/ir/binary.h"
#include "rpc/protocol/description.h"

namespace cleave {
namespace {

using SeatState = Seats::State;

constexpr Seconds kGrace = 3;

// The job cannot go on, and the pserver is not to blame.
class JobMismatch : public Error {
 public:
  using Error::Error;
};

}  // namespace

Host::Host(Network& network, HostOptions options, const OpRegistry& registry)
    : network_(&network),
      options_(std::move(options)),
      registry_(&registry),
      knows_place_(options_.knows_place()),
      seats_(network),
      rendezvous_(network, options_.address,
                  options_.index == 0 && !options_.program ? options_.pservers : 1),
      progress_at_(network.now()),
      reported_at_(progress_at_) {
  if (options_.rendezvous.empty()) return;
  Message message;
  wire::Registration& registration = *message.header.mutable_registration();
  registration.set_pserver(options_.index);
  registration.set_pservers(options_.pservers);
  registration.set_address(options_.address);
  coordinator_ = network.connect(options_.rendezvous);
  network.send(coordinator_, std::move(message));
}

void Host::handle(LinkEvent event) {
  if (!event.message) {
    std::erase_if(held_, [&](const Held& held) { return held.event.link == event.link; });
  }
  held_.push_back({std::move(event), network_->now()});
  release_held();
}

bool Host::must_wait(const Held& held) const {
  if (ended_ || !held.event.message) return false;
  const wire::Request& request = held.event.message->header.request();
  // Only a few missed heartbeats tell a restart after a power cut from a second claim to a seat.
  if (request.has_hello() && std::cmp_less(request.hello().rank(), seats_.size())) {
    const auto rank = static_cast<int>(request.hello().rank());
    const Seconds patience = (0.4 * std::min(options_.limits.dead, 10.0)) + (4 * kTick);
    return seats_.state(rank) == SeatState::kTaken && goes_on_without(rank) &&
           network_->health(seats_.link(rank)).connected && network_->now() < held.since + patience;
  }
  if (!request.has_join() && !request.has_leave_if_saved()) return false;
  const std::optional<int> rank = seats_.rank_on(held.event.link);
  const auto found = plans_.find(request.plan());
  if (!rank || found == plans_.end()) return false;
  ServedPlan& plan = *found->second;
  // Its pushes would fall into the middle of a save or a load.
  if (request.has_join()) return plan.has_lost(*rank) && plan.is_led();
  // It must not leave the last save to a trainer that may be dead.
  for (int other = 0; plan.ledger().unsaved && other < seats_.size(); ++other) {
    if (plan.has_member(other) && !network_->health(seats_.link(other)).connected) return true;
  }
  return false;
}

void Host::release_held() {
  while (true) {
    const auto due = std::ranges::find_if(held_, [&](const Held& one) { return !must_wait(one); });
    if (due == held_.end()) return;
    LinkEvent event = std::move(due->event);
    held_.erase(due);
    take(std::move(event));
  }
}

void Host::take(LinkEvent event) {
  if (ended_) {
    if (!failure_.empty()) network_->send(event.link, failure_message(failure_));
    network_->close(event.link);
    if (event.message && event.message->header.request().has_hello()) --latecomers_;
    return;
  }
  try {
    if (event.message) {
      dispatch(event.link, std::move(*event.message));
    } else {
      on_lost(event.link, event.reason);
    }
    advance();
  } catch (const JobMismatch& error) {
    network_->send(event.link, failure_message(error.what()));
    network_->close(event.link);
    end(error.what());
    --latecomers_;
  } catch (const std::exception& error) {
    end(fmt::format("{}: {}", name(), error.what()));
  }
}

void Host::dispatch(Link link, Message message) {
  const wire::Header& header = message.header;
  const std::optional<int> rank = seats_.rank_on(link);
  if (header.has_request()) {
    serve(link, std::move(message));
  } else if (header.has_failure()) {
    const std::string cause = header.failure().empty() ? "the job failed" : header.failure();
    if (rank) {
      on_failure(*rank, cause);
    } else if (link == coordinator_ || rendezvous_.has_pserver_on(link)) {
      end(cause);
    }
  } else if (header.has_goodbye() && rank) {
    seats_.give_up(*rank, SeatState::kLeft);
    for (const auto& [number, plan] : plans_) plan->leave(*rank);
    progress_at_ = network_->now();
  } else if (header.has_registration()) {
    try {
      rendezvous_.add(link, header.registration());
      progress_at_ = network_->now();
    } catch (const Error& error) {
      network_->send(link, failure_message(fmt::format("{} refused: {}", name(), error.what())));
      network_->close(link);
    }
  }
}

void Host::serve(Link link, Message request) {
  const wire::Request& header = request.header.request();
  Message message;
  wire::Reply& reply = *message.header.mutable_reply();
  reply.set_id(header.id());
  try {
    if (header.has_locate()) {
      rendezvous_.locate(link, header.id());
      return;
    }
    if (header.has_status()) {
      reply.add_texts(describe_status());
    } else if (header.has_probe()) {
      reply.add_texts(describe_wait());
      reply.set_idle_seconds(network_->now() - progress_at_);
    } else if (header.has_hello()) {
      seat(link, header.hello());
    } else if (const std::optional<int> rank = seats_.rank_on(link)) {
      const bool answered = serve_trainer(*rank, request, message);
      progress_at_ = network_->now();
      if (!answered) return;
    } else {
      fail("only a trainer of the job can ask that");
    }
  } catch (const StateLost&) {
    throw;
  } catch (const JobMismatch&) {
    throw;
  } catch (const std::exception& error) {
    message.values.clear();
    reply.set_error(error.what());
  }
  network_->send(link, std::move(message));
}

void Host::seat(Link link, const wire::Hello& hello) {
  if (hello.rank() >= hello.trainers() || hello.trainers() > kMaxProcesses ||
      (seats_.size() > 0 && std::cmp_greater_equal(hello.rank(), seats_.size()) &&
       seats_.count(SeatState::kVacant) == 0)) {
    fail("a job of {} trainers has no trainer {}",
         seats_.size() > 0 ? seats_.size() : hello.trainers(), hello.rank());
  }
  if (hello.pserver() >= hello.pservers() || hello.pservers() > kMaxProcesses) {
    fail("there is no pserver {} of {}", hello.pserver(), hello.pservers());
  }
  if (seats_.rank_on(link)) fail("this connection already is a trainer's");
  const auto rank = static_cast<int>(hello.rank());
  const bool in_range = rank < seats_.size();
  if (in_range && seats_.state(rank) == SeatState::kTaken && goes_on_without(rank) &&
      !network_->health(seats_.link(rank)).connected) {
    lose(rank, "was restarted");
  }
  if (in_range &&
      (seats_.state(rank) == SeatState::kTaken || seats_.state(rank) == SeatState::kLeft)) {
    fail("the job already has a trainer {}", rank);
  }
  const auto refuse = [&](const std::string& cause) {
    if (in_range && seats_.state(rank) == SeatState::kLost) throw Error(cause);
    throw JobMismatch(cause);  // the job still needs this trainer, and cannot have it
  };
  if (seats_.size() > 0 && std::cmp_not_equal(hello.trainers(), seats_.size())) {
    refuse(fmt::format("the trainer count differs: trainer {} has {}, but the job has {}", rank,
                       hello.trainers(), seats_.size()));
  }
  if (knows_place_ && (std::cmp_not_equal(hello.pserver(), options_.index) ||
                       std::cmp_not_equal(hello.pservers(), options_.pservers))) {
    refuse(fmt::format(
        "the pserver order or count differs: trainer {} takes {} of {} for pserver {} of {}", rank,
        name(), options_.pservers, hello.pserver(), hello.pservers()));
  }
  knows_place_ = true;
  options_.index = static_cast<int>(hello.pserver());
  options_.pservers = static_cast<int>(hello.pservers());
  seats_.resize(static_cast<int>(hello.trainers()));
  seats_.take(rank, link);
  if (options_.program) {
    std::string description = describe_plan(options_.program->attrs);
    try {
      add_plan(0, *std::exchange(options_.program, std::nullopt), std::move(description));
    } catch (const std::exception& error) {
      throw StateLost(error.what());
    }
  }
  progress_at_ = network_->now();
}

ServedPlan& Host::plan_of(int rank, uint64_t number) {
  const auto plan = plans_.find(number);
  if (plan == plans_.end() || !plan->second->has_member(rank)) {
    fail("trainer {} has not joined plan {}", rank, number);
  }
  return *plan->second;
}

bool Host::serve_trainer(int rank, Message& request, Message& reply) {
  const wire::Request& header = request.header.request();
  if (header.has_join()) {
    join(rank, request, reply);
    return true;
  }
  ServedPlan& plan = plan_of(rank, header.plan());
  if (!header.exchange().pushes().empty()) {
    seats_.note_push(rank);
  } else if (header.has_position() && header.position().deal() != 0) {
    plan.ledger().passes.record(header.position());
  }
  if (header.meet().last()) stop_with(header.meet().call());
  if (header.has_exchange() || header.has_meet() || header.has_combine()) {
    plan.post(rank, std::move(request));
    return false;
  }
  if (header.has_leave()) {
    plan.leave(rank);
  } else if (header.has_stop()) {
    plan.stop(rank);
  } else if (header.has_leave_if_saved()) {
    reply.header.mutable_reply()->add_counts(
        plan.leave_if_saved(rank, header.leave_if_saved()) ? 0 : 1);
  } else if (header.has_halt()) {
    plan.halt(header.halt());
  } else if (header.has_command()) {
    command(rank, request, reply);
  } else {
    fail("the request is of no known kind");
  }
  plan.fill(*reply.header.mutable_reply()->mutable_progress());
  return true;
}

void Host::command(int rank, const Message& request, Message& reply) {
  const wire::Request& header = request.header.request();
  ServedPlan& plan = plan_of(rank, header.plan());
  CommandTarget target{
      .shard = &plan.shard(),
      .covered = {&plan.shard()},
      .ledger = &plan.ledger(),
      .trainers = seats_.size(),
      .living = plan.living(),
      .storage = options_.storage,
      .shortage = [this](int64_t more) { return memory_.check(table_bytes(), more); }};
  for (const uint64_t other : header.command().with_plans()) {
    target.covered.push_back(&plan_of(rank, other).shard());
  }
  const Seconds began = network_->now();
  if (header.command().verb() == wire::Command::COMMIT) plan.check_stayed_idle(header.command());
  run_command(request, target, reply);
  if (header.command().verb() != wire::Command::SAVE) return;
  plan.count_idle_pushes(header.command(), *reply.header.mutable_reply());
  // To end after its own part of a last save would fail the job before a slower pserver is done.
  if (stop_at_) {
    const Seconds now = network_->now();
    stop_at_ = now + kGrace + options_.limits.dead + (now - began);
  }
}

void Host::join(int rank, const Message& request, Message& reply) {
  const wire::Request& header = request.header.request();
  wire::Reply& answer = *reply.header.mutable_reply();
  if (!plans_.contains(header.plan())) {
    if (request.values.size() != 2) {
      answer.set_needs_program(true);
      return;
    }
    add_plan(header.plan(), parse_binary(request.values[0].data.as_bytes_view()),
             std::string(request.values[1].data.as_bytes_view()));
  }
  ServedPlan& plan = *plans_.at(header.plan());
  if (plan.fingerprint() != header.join().fingerprint()) {
    answer.set_mismatch(true);
    reply.values.emplace_back(Tensor::of_bytes(plan.description()));
    return;
  }
  if (plan.has_lost(rank)) network_->report(fmt::format("{}: trainer {} is back", name(), rank));
  answer.add_counts(plan.has_lost(rank) ? 1 : 0);
  answer.add_counts(static_cast<int64_t>(plan.calls_made()));
  plan.join(rank, header.join());
  plan.fill(*answer.mutable_progress());
}

void Host::add_plan(uint64_t number, Program program, std::string description) {
  auto plan = std::make_unique<ServedPlan>(
      std::move(program), std::move(description), seats_.size(), *registry_,
      [this](int rank, Message reply) { network_->send(seats_.link(rank), std::move(reply)); },
      [this] { return network_->now(); });
  const ShardPlace place = plan->shard().place();
  if (place.pserver != options_.index || place.pservers != options_.pservers) {
    fail("the program is for pserver {} of {}, not {} of {}", place.pserver, place.pservers,
         options_.index, options_.pservers);
  }
  for (int rank = 0; rank < seats_.size(); ++rank) {
    if (seats_.state(rank) == SeatState::kLeft) plan->leave(rank);
    if (seats_.state(rank) == SeatState::kLost) plan->lose(rank);
  }
  plan->watch_memory([this] { return check_memory(); });
  plans_[number] = std::move(plan);
}

int64_t Host::table_bytes() const {
  int64_t bytes = 0;
  for (const auto& [number, plan] : plans_) bytes += plan->shard().table_bytes();
  return bytes;
}

std::string Host::check_memory() {
  const std::string shortage = memory_.check(table_bytes());
  if (shortage.empty()) return {};
  Names tables;
  for (const auto& [number, plan] : plans_) {
    std::ranges::move(plan->shard().describe_tables(), std::back_inserter(tables));
  }
  return fmt::format("{} {}: {}. The job can still save", name(), shortage,
                     fmt::join(tables, ", "));
}

bool Host::goes_on_without(int rank) const {
  const auto knows = [&](const auto& at) {
    return at.second->has_member(rank) || at.second->has_lost(rank);
  };
  return std::ranges::any_of(plans_, knows) &&
         std::ranges::none_of(plans_, [](const auto& at) { return at.second->is_sync(); });
}

bool Host::can_lose(int rank) const {
  return goes_on_without(rank) && seats_.count(SeatState::kLost) + 1 < seats_.size();
}

void Host::on_failure(int rank, const std::string& cause) {
  const auto is_in_use = [&](const auto& at) { return at.second->has_member(rank); };
  const auto may_save = [](const auto& at) {
    return at.second->saves() && at.second->has_members();
  };
  if (seats_.is_newcomer(rank) && can_lose(rank)) {
    lose(rank, "could not return: " + cause);
  } else if (seats_.count(SeatState::kVacant) == 0 && std::ranges::none_of(plans_, is_in_use) &&
             std::ranges::any_of(plans_, may_save)) {
    // It had closed, and left the last save to the others.
    stop_with(cause);
    stop_is_failure_ = true;
    seats_.give_up(rank, SeatState::kLeft);
    for (const auto& [number, plan] : plans_) plan->leave(rank);
  } else {
    end(cause);
  }
}

void Host::on_lost(Link link, const std::string& reason) {
  rendezvous_.forget(link);
  if (link == coordinator_ && seats_.size() == 0) {
    end(fmt::format("pserver 0 ({}) {}", options_.rendezvous, reason));
  }
  const std::optional<int> rank = seats_.rank_on(link);
  if (!rank) return;
  if (can_lose(*rank)) {
    lose(*rank, reason);
  } else {
    end(fmt::format("trainer {} {}", *rank, reason));
  }
}

void Host::lose(int rank, const std::string& reason) {
  seats_.give_up(rank, SeatState::kLost);
  for (const auto& [number, plan] : plans_) plan->lose(rank);
  progress_at_ = network_->now();
  if (options_.index != 0) return;
  Message warning;
  warning.header.set_warning(fmt::format(
      "trainer {} {}. The job goes on without it: part of its last batch may have been applied",
      rank, reason));
  seats_.send_to_all(warning);
  if (!options_.embedded) network_->report(name() + ": " + warning.header.warning());
}

void Host::advance() {
  if (ended_) return;
  for (const auto& [number, plan] : plans_) plan->advance();
  std::erase_if(plans_, [](const auto& entry) { return entry.second->is_over(); });
  if (seats_.size() > 0 &&
      seats_.count(SeatState::kVacant) + seats_.count(SeatState::kTaken) == 0) {
    const bool loses_work = options_.index == 0 && std::ranges::any_of(plans_, [](const auto& at) {
                              return at.second->saves() && at.second->ledger().unsaved;
                            });
    if (loses_work) end("the job's last trainer was lost before it had saved");
    end(stop_is_failure_ ? stop_reason_ : "");
  }
}

std::string Host::describe_wait() const {
  Names waits;
  for (const auto& [number, plan] : plans_) {
    std::string wait = plan->describe_wait([&](int rank) { return seats_.condition(rank); });
    if (!wait.empty()) waits.push_back(std::move(wait));
  }
  if (!waits.empty()) return join_some(waits, "; ");
  Names missing = rendezvous_.missing();
  if (missing.empty()) missing = seats_.vacancies();
  if (!missing.empty())
    return fmt::format("it awaits {}, which never came", fmt::join(missing, ", "));
  if (seats_.size() > 0) return {};
  if (coordinator_ != 0 && !network_->health(coordinator_).ever_connected) {
    return fmt::format("it awaits pserver 0 ({}), which never came", options_.rendezvous);
  }
  return "it awaits its first trainer, which never came";
}

std::string Host::describe_status() const {
  const std::string wait = describe_wait();
  std::string text =
      fmt::format("{}: last progress {:.1f} s ago; {}\n", name(), network_->now() - progress_at_,
                  wait.empty() ? "nobody waits" : wait);
  for (size_t pserver = 1; pserver < rendezvous_.addresses().size(); ++pserver) {
    const std::string& address = rendezvous_.addresses()[pserver];
    if (!address.empty()) text += fmt::format("pserver {} is at {}\n", pserver, address);
  }
  for (const auto& [number, plan] : plans_) {
    text += fmt::format("plan {} ({}) is at step {}\n", number, plan->is_sync() ? "sync" : "async",
                        plan->shard().step());
    for (const std::string& table : plan->shard().describe_tables()) text += "  " + table + "\n";
    for (int rank = 0; rank < seats_.size(); ++rank) {
      text += fmt::format("  trainer {} {}\n", rank, plan->describe_member(rank));
    }
  }
  return text;
}

HostFigures Host::figures() const {
  HostFigures figures{.index = knows_place_ ? std::optional(options_.index) : std::nullopt,
                      .address = options_.address,
                      .idle = network_->now() - progress_at_,
                      .trainers = {{"awaited", seats_.count(SeatState::kVacant)},
                                   {"present", seats_.count(SeatState::kTaken)},
                                   {"left", seats_.count(SeatState::kLeft)},
                                   {"lost", seats_.count(SeatState::kLost)}}};
  for (const auto& [number, plan] : plans_) figures.plans.push_back(plan->figures(number));
  return figures;
}

// A trainer that waits reports and times out by itself. What is left is a job that never starts.
void Host::tick() {
  const Seconds now = network_->now();
  if (stop_at_ && now >= *stop_at_) end(stop_reason_);
  release_held();
  if (std::ranges::any_of(plans_, [](const auto& at) { return at.second->is_save_due(); })) {
    try {
      advance();
    } catch (const std::exception& error) {
      end(fmt::format("{}: {}", name(), error.what()));
    }
  }
  const bool starting = seats_.size() == 0 || seats_.count(SeatState::kVacant) > 0;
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

void Host::stop(const std::string& reason) { stop_with(fmt::format("{} {}", name(), reason)); }

void Host::stop_with(const std::string& failure) {
  if (stop_at_) return;
  stop_reason_ = failure;
  stop_at_ = network_->now();
  for (const auto& [number, plan] : plans_) {
    plan->halt(stop_reason_);
    if (plan->saves()) stop_at_ = network_->now() + std::max(kGrace, options_.limits.dead);
  }
}

// Trainers that are still starting would otherwise wait for a pserver that has been and gone.
bool Host::ended() const {
  return ended_ && (latecomers_ <= 0 || network_->now() >= stop_at_.value_or(0));
}

void Host::end(const std::string& failure) {
  if (std::exchange(ended_, true)) return;
  failure_ = failure;
  // The next job may start while this process still tells the others.
  for (const auto& [number, plan] : plans_) plan->ledger().give_up_folder();
  if (!stop_at_) {
    stop_at_ = network_->now() + kGrace;
    // Before the first trainer has come, their number is not known.
    latecomers_ = seats_.size() == 0 ? int{kMaxProcesses} : seats_.count(SeatState::kVacant);
  }
  if (!failure.empty()) seats_.send_to_all(failure_message(failure));
  if (!failure.empty()) network_->send(coordinator_, failure_message(failure));
  for (int rank = 0; rank < seats_.size(); ++rank) network_->close(seats_.link(rank));
  network_->close(coordinator_);
  rendezvous_.dismiss(failure);
}

}  // namespace cleave
