#include "rpc/server/served_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "framework/ir/roles.h"

namespace cleave {
namespace {

int replicas_of(const Program& program, int processes) {
  const int64_t trainers = program.attrs.get<int64_t>("trainers");
  if (trainers < 1 || trainers > kMaxProcesses || trainers % processes != 0) {
    fail("the plan is for {} trainers, but the job has {} trainer processes", trainers, processes);
  }
  return static_cast<int>(trainers / processes);
}

}  // namespace

const wire::Exchange* ServedPlan::Member::exchange() const {
  return request && request->header.request().has_exchange() ? &request->header.request().exchange()
                                                             : nullptr;
}

const wire::Barrier* ServedPlan::Member::barrier() const {
  return request && request->header.request().has_barrier() ? &request->header.request().barrier()
                                                            : nullptr;
}

ServedPlan::ServedPlan(Program program, std::string description, int processes,
                       const OpRegistry& registry, Respond respond, std::function<Seconds()> clock,
                       std::function<std::string()> over_limit)
    : blocks_(std::move(program), registry),
      fingerprint_(blocks_.program().attrs.get<std::string>("plan")),
      description_(std::move(description)),
      sync_(blocks_.program().attrs.get<std::string>("mode") == "sync"),
      replicas_(replicas_of(blocks_.program(), processes)),
      respond_(std::move(respond)),
      clock_(std::move(clock)),
      over_limit_(std::move(over_limit)),
      members_(processes),
      combiner_(processes, respond_) {
  // One pserver is enough to hold a trainer back.
  if (blocks_.program().attrs.has("max_lead") && is_coordinator()) {
    max_lead_ = blocks_.program().attrs.get<int64_t>("max_lead");
  }
}

bool ServedPlan::is_over() const {
  return std::ranges::all_of(members_, [](const Member& one) { return one.state == State::kLeft; });
}

bool ServedPlan::has_members() const { return std::ranges::any_of(members_, &Member::counts); }

bool ServedPlan::has_leader() const { return leader_ && has_members(); }

int ServedPlan::rank_of(const Member& member) const {
  return static_cast<int>(&member - members_.data());
}

std::vector<int> ServedPlan::living() const {
  std::vector<int> ranks;
  for (const Member& member : members_) {
    if (member.state != State::kLost) ranks.push_back(rank_of(member));
  }
  return ranks;
}

void ServedPlan::join(int rank, const wire::Join& join) {
  Member& member = members_[rank];
  if (member.state == State::kActive || member.state == State::kLeft) {
    fail("trainer {} has joined this plan before", rank);
  }
  const bool returning = member.state == State::kLost;
  if (returning && slowest_steps() != std::numeric_limits<int64_t>::max())
    member.async_steps = slowest_steps();
  member.state = State::kActive;
  member.longest_queue = std::min(join.queue(), kLongestQueue);
  roll_call_ |= join.roll_call();
  if (join.saves() && !std::exchange(saves_, true)) {
    schedule_ = {join.save_steps(), join.save_seconds()};
  }
}

bool ServedPlan::leave_if_saved(int rank, bool ends_well) {
  const bool is_last = std::ranges::count_if(members_, &Member::counts) == 1;
  if (is_last && ledger_.unsaved) return false;
  if (is_last && ends_well && halt_.empty()) ledger_.close();
  leave(rank);
  return true;
}

void ServedPlan::leave(int rank) {
  Member& member = members_[rank];
  combiner_.drop(rank, "has left");
  member.leaves = true;
  if (member.longest_queue > 0 && member.request) return;
  member = {.state = State::kLeft, .steps = member.steps};
}

void ServedPlan::lose(int rank) {
  Member& member = members_[rank];
  combiner_.drop(rank, "was lost");
  if (!member.counts()) return;
  member = {.state = State::kLost, .steps = member.steps};
}

void ServedPlan::stop(int rank) {
  const wire::Barrier* barrier = members_[rank].barrier();
  stopping_ |= barrier != nullptr && barrier->ends_pass();
}

void ServedPlan::halt(const std::string& reason) {
  if (halt_.empty()) halt_ = reason;
}

void ServedPlan::post(int rank, Message request) {
  Member& member = members_[rank];
  if (member.leaves) fail("trainer {} has left this plan", rank);
  if (request.header.request().has_combine()) {
    combiner_.post(rank, std::move(request));
    return;
  }
  if (member.request && member.queue.size() >= member.longest_queue) {
    fail("trainer {} already has a call under way", rank);
  }
  const wire::Exchange& exchange = request.header.request().exchange();
  if (exchange.has_verdict() != member.tried.has_value()) fail("a verdict must follow a trial");
  if (member.tried) {
    member.request = std::exchange(member.tried, std::nullopt);
    wire::Request& push = member.request->as_request();
    push.set_id(request.header.request().id());
    *push.mutable_exchange()->mutable_verdict() = exchange.verdict();
    return;
  }
  if (exchange.pushes_size() > replicas_) {
    fail("there are {} pushes from {} replicas", exchange.pushes_size(), replicas_);
  }
  if (request.header.request().has_exchange()) blocks_.check(exchange, request.values);
  if (member.request) {
    member.queue.push_back(std::move(request));
  } else {
    begin(member, std::move(request));
  }
}

void ServedPlan::begin(Member& member, Message request) {
  member.request = std::move(request);
  if (member.exchange() != nullptr && member.exchange()->pushes().empty()) {
    answer_exchange(member, false);
  }
}

void ServedPlan::fill(wire::Progress& progress) const {
  progress.set_step(blocks_.step());
  progress.set_samples(ledger_.samples);
  progress.set_saved_step(ledger_.saved_step);
  progress.set_unsaved(ledger_.unsaved);
  progress.set_save_due(schedule_.is_due());
  if (leader_) {
    for (const Member& member : members_) {
      if (member.idle) progress.add_idle(rank_of(member));
    }
  }
  progress.set_huge(blocks_.guard().has_met_huge_values());
  if (!sync_) progress.set_halt(halt_);
}

Message ServedPlan::reply_to(const Member& member) const {
  Message reply;
  reply.as_reply().set_id(member.request ? member.request->header.request().id() : 0);
  wire::Progress& progress = *reply.as_reply().mutable_progress();
  fill(progress);
  // Sync trainers must all halt after the same step, so they hear of it only together.
  if (member.applied_at || member.barrier() != nullptr) progress.set_halt(halt_);
  return reply;
}

void ServedPlan::respond(Member& member, Message reply) {
  if (!sync_ && saves_ && (member.applied_at || member.barrier() != nullptr))
    member.answered_at = clock_();
  member.request.reset();
  member.applied_at.reset();
  member.overflow.clear();
  respond_(rank_of(member), std::move(reply));
}

void ServedPlan::answer_exchange(Member& member, bool report) {
  if (!member.request) return;
  Message reply = reply_to(member);
  wire::Progress& progress = *reply.as_reply().mutable_progress();
  progress.set_applied_at(member.applied_at.value_or(0));
  progress.set_stop(stopping_ && member.applied_at);
  progress.set_report(report);
  progress.set_overflow(member.overflow);
  reply.bfloat16 = member.exchange()->bfloat16();
  try {
    reply.values = blocks_.answer(*member.exchange(), member.request->values);
  } catch (const std::exception& error) {
    refuse(reply.as_reply(), error.what());
  }
  respond(member, std::move(reply));
}

// In sync mode all the pushes make one step, and in async mode each is one.
void ServedPlan::run_pushes(std::span<Member* const> members, bool trial) {
  const std::string& phase = members.front()->exchange()->phase();
  for (Member* member : members) {
    const wire::Exchange& exchange = *member->exchange();
    if (exchange.phase() != phase) fail("the phases '{}' and '{}' met", phase, exchange.phase());
    std::vector<Value> copies = trial ? member->request->values : std::vector<Value>();
    std::span<Value> values = trial ? copies : member->request->values;
    for (const wire::Push& push : exchange.pushes()) {
      blocks_.take(push, values);
      if (!sync_) blocks_.run(phase);
    }
  }
  if (sync_) blocks_.run(phase);
}

bool ServedPlan::apply(std::span<Member* const> members) {
  const wire::Exchange& first = *members.front()->exchange();
  const bool is_step = first.phase() == kStepPhase;
  const bool huge =
      std::ranges::any_of(members, [](Member* one) { return one->exchange()->huge(); });
  const int64_t step = blocks_.step();
  std::string overflow = first.verdict().overflow();
  try {
    if (is_step && overflow.empty() && (huge || blocks_.guard().has_met_huge_values())) {
      overflow = blocks_.try_out([&] { run_pushes(members, true); });
    }
    // A trainer whose pushes wait in a queue does not stay to hear of a trial.
    if (is_step && huge && !first.has_verdict() && blocks_.place().pservers > 1 &&
        members.front()->longest_queue == 0) {
      for (Member* member : members) {
        Message reply = reply_to(*member);
        reply.as_reply().set_status(wire::TRIED);
        reply.as_reply().mutable_progress()->set_overflow(overflow);
        member->tried = std::move(member->request);
        respond(*member, std::move(reply));
      }
      return false;
    }
    overflow.empty() ? run_pushes(members, false) : blocks_.drop_inputs();
  } catch (const std::exception& error) {
    throw StateLost(fmt::format("step {} failed: {}", step + 1, error.what()));
  }
  for (Member& member : members_) member.has_had_event = false;
  for (Member* member : members) {
    member->applied_at = step;
    member->overflow = overflow;
    if (!is_step) continue;
    stopping_ |= member->exchange()->stop();
    if (!overflow.empty()) continue;
    ++member->steps;
    ++member->async_steps;
    ledger_.samples += std::clamp<int64_t>(member->exchange()->samples(), 0, INT32_MAX);
    ledger_.note_step();
    const wire::Request& request = member->request->header.request();
    if (request.has_position()) ledger_.passes.record(request.position());
  }
  if (is_step && saves_) schedule_.note_steps(step, blocks_.step(), blocks_.bytes(), clock_());
  halt(over_limit_());
  return true;
}

int64_t ServedPlan::slowest_steps() const {
  int64_t least = std::numeric_limits<int64_t>::max();
  for (const Member& member : members_) {
    if (member.counts() && member.barrier() == nullptr) least = std::min(least, member.async_steps);
  }
  return least;
}

void ServedPlan::advance_async() {
  if (roll_call_ && std::ranges::count(members_, State::kExpected, &Member::state) > 0) return;
  for (Member& member : members_) {
    if (member.exchange() != nullptr && !member.applied_at) apply(std::array{&member});
  }
  const int64_t least = max_lead_ ? slowest_steps() : 0;
  for (Member& member : members_) {
    if (!member.applied_at || (max_lead_ && member.async_steps - least >= *max_lead_)) continue;
    answer_exchange(member, member.exchange()->report());
  }
}

void ServedPlan::step_together() {
  std::vector<Member*> stepping;
  bool report = false;
  for (Member& member : members_) {
    if (member.exchange() == nullptr) continue;
    stepping.push_back(&member);
    report |= member.exchange()->report();
  }
  if (!apply(stepping)) return;
  for (Member* member : stepping) answer_exchange(*member, report);
}

bool ServedPlan::advance_queues() {
  bool moved = false;
  for (Member& member : members_) {
    for (; !member.request && !member.queue.empty(); moved = true) {
      begin(member, std::move(member.queue.front()));
      member.queue.pop_front();
    }
    if (member.request || !member.leaves) continue;
    leave(rank_of(member));
    moved = true;
  }
  return moved;
}

void ServedPlan::advance() {
  do {
    decide();
  } while (advance_queues());
}

void ServedPlan::decide() {
  if (frozen_) return;
  if (!sync_) advance_async();
  if (hand_over_to_last_save()) return;
  const auto is_awaited = [](const Member& member) { return member.counts() && !member.request; };
  const auto is_needed = [&](const Member& member) { return is_awaited(member) && !member.idle; };
  if (std::ranges::none_of(members_, [](const Member& one) { return one.request.has_value(); }))
    return;
  if (std::ranges::any_of(members_, is_needed) && !do_without_the_idle()) return;
  if (std::ranges::none_of(members_, &Member::exchange)) {
    release_barrier();
  } else if (sync_) {
    step_together();
  }
}

}  // namespace cleave
