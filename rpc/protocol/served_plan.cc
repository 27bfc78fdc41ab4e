#include "rpc/protocol/served_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "framework/ir/roles.h"
#include "rpc/protocol/description.h"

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

const wire::Meet* ServedPlan::Member::meet() const {
  return request && request->header.request().has_meet() ? &request->header.request().meet()
                                                         : nullptr;
}

ServedPlan::ServedPlan(Program program, std::string description, int processes,
                       const OpRegistry& registry, Respond respond)
    : shard_(std::move(program), registry),
      fingerprint_(shard_.program().attrs.get<std::string>("plan")),
      description_(std::move(description)),
      sync_(shard_.program().attrs.get<std::string>("mode") == "sync"),
      replicas_(replicas_of(shard_.program(), processes)),
      respond_(std::move(respond)),
      members_(processes),
      combiner_(processes, respond_) {
  // One pserver is enough to hold a trainer back.
  if (shard_.program().attrs.has("max_lead") && shard_.place().pserver == 0) {
    max_lead_ = shard_.program().attrs.get<int64_t>("max_lead");
  }
}

bool ServedPlan::is_over() const {
  return std::ranges::all_of(members_, [](const Member& one) { return one.state == State::kLeft; });
}

bool ServedPlan::is_led() const {
  return leader_ && std::ranges::any_of(members_, &Member::counts);
}

int ServedPlan::rank_of(const Member& member) const {
  return static_cast<int>(&member - members_.data());
}

bool ServedPlan::join(int rank, const wire::Join& join) {
  Member& member = members_[rank];
  if (member.state == State::kActive || member.state == State::kLeft) {
    fail("trainer {} has joined this plan before", rank);
  }
  const bool returning = member.state == State::kLost;
  if (returning && least_lead() != std::numeric_limits<int64_t>::max()) member.lead = least_lead();
  member.state = State::kActive;
  member.longest_line = std::min(join.line(), kLongestLine);
  roll_call_ |= join.roll_call();
  saves_ |= join.saves();
  return returning && has_met_;
}

void ServedPlan::leave(int rank) {
  Member& member = members_[rank];
  combiner_.drop(rank, "has left");
  member.leaves = true;
  if (member.longest_line > 0 && member.request) return;
  member = {.state = State::kLeft, .steps = member.steps};
}

void ServedPlan::lose(int rank) {
  Member& member = members_[rank];
  combiner_.drop(rank, "was lost");
  if (!member.counts()) return;
  member = {.state = State::kLost, .steps = member.steps};
  ++losses_;
}

void ServedPlan::stop(int rank) {
  const wire::Meet* meet = members_[rank].meet();
  stopping_ |= meet != nullptr && meet->ends_pass();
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
  if (member.request && member.line.size() >= member.longest_line) {
    fail("trainer {} already has a call under way", rank);
  }
  const wire::Exchange& exchange = request.header.request().exchange();
  if (exchange.pushes_size() > replicas_) {
    fail("there are {} pushes from {} replicas", exchange.pushes_size(), replicas_);
  }
  if (request.header.request().has_exchange()) shard_.check(exchange, request.values);
  if (member.request) {
    member.line.push_back(std::move(request));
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
  progress.set_step(shard_.step());
  progress.set_samples(ledger_.samples);
  progress.set_saved_step(ledger_.saved_step);
  progress.set_losses(losses_);
  if (!sync_) progress.set_halt(halt_);
}

PlanFigures ServedPlan::figures(uint64_t number) const {
  const auto waits = [](const Member& member) { return member.request.has_value(); };
  return {.number = number,
          .steps = shard_.step(),
          .samples = ledger_.samples,
          .saved_step = ledger_.saved_step,
          .waiting = std::ranges::count_if(members_, waits),
          .tables = shard_.table_figures()};
}

Message ServedPlan::reply_to(const Member& member) const {
  Message reply;
  reply.header.mutable_reply()->set_id(member.request ? member.request->header.request().id() : 0);
  wire::Progress& progress = *reply.header.mutable_reply()->mutable_progress();
  fill(progress);
  // Sync trainers must all halt after the same step, so they hear of it only together.
  if (member.applied_at || member.meet() != nullptr) progress.set_halt(halt_);
  return reply;
}

void ServedPlan::respond(Member& member, Message reply) {
  member.request.reset();
  member.applied_at.reset();
  respond_(rank_of(member), std::move(reply));
}

void ServedPlan::answer_exchange(Member& member, bool report) {
  if (!member.request) return;
  Message reply = reply_to(member);
  wire::Progress& progress = *reply.header.mutable_reply()->mutable_progress();
  progress.set_applied_at(member.applied_at.value_or(0));
  progress.set_stop(stopping_ && member.applied_at);
  progress.set_report(report);
  reply.bfloat16 = member.exchange()->bfloat16();
  try {
    reply.values = shard_.answer(*member.exchange(), member.request->values);
  } catch (const std::exception& error) {
    reply.header.mutable_reply()->set_error(error.what());
  }
  respond(member, std::move(reply));
}

// In sync mode all the pushes make one step, and in async mode each is one.
void ServedPlan::apply(std::span<Member* const> members) {
  const std::string& phase = members.front()->exchange()->phase();
  const int64_t step = shard_.step();
  try {
    for (Member* member : members) {
      const wire::Exchange& exchange = *member->exchange();
      if (exchange.phase() != phase) fail("the phases '{}' and '{}' met", phase, exchange.phase());
      std::span<Value> values = member->request->values;
      for (const wire::Push& push : exchange.pushes()) {
        shard_.take(push, values);
        if (!sync_) shard_.run(phase);
      }
    }
    if (sync_) shard_.run(phase);
  } catch (const std::exception& error) {
    throw StateLost(fmt::format("step {} failed: {}", step + 1, error.what()));
  }
  for (Member* member : members) {
    member->applied_at = step;
    if (phase != kStepPhase) continue;
    ++member->steps;
    ++member->lead;
    ledger_.samples += std::clamp<int64_t>(member->exchange()->samples(), 0, INT32_MAX);
    stopping_ |= member->exchange()->stop();
  }
  if (over_limit_) halt(over_limit_());
}

int64_t ServedPlan::least_lead() const {
  int64_t least = std::numeric_limits<int64_t>::max();
  for (const Member& member : members_) {
    if (member.counts() && member.meet() == nullptr) least = std::min(least, member.lead);
  }
  return least;
}

void ServedPlan::advance_async() {
  if (roll_call_ && std::ranges::count(members_, State::kExpected, &Member::state) > 0) return;
  for (Member& member : members_) {
    if (member.exchange() != nullptr && !member.applied_at) apply(std::array{&member});
  }
  const int64_t least = max_lead_ ? least_lead() : 0;
  for (Member& member : members_) {
    if (!member.applied_at || (max_lead_ && member.lead - least >= *max_lead_)) continue;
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
  apply(stepping);
  for (Member* member : stepping) answer_exchange(*member, report);
}

void ServedPlan::hold_meeting() {
  std::vector<Member*> present;
  for (Member& member : members_) {
    member.lead = 0;
    if (member.meet() == nullptr) continue;
    if (!present.empty() && member.meet()->urgency() > present[0]->meet()->urgency()) {
      present.clear();
    }
    if (present.empty() || member.meet()->urgency() == present[0]->meet()->urgency()) {
      present.push_back(&member);
    }
  }
  const wire::Meet meet = *present[0]->meet();
  Message gathered;
  wire::Reply& all = *gathered.header.mutable_reply();
  Names calls;
  bool conflict = false;
  for (const Member* member : present) {
    const std::vector<Value>& values = member->request->values;
    all.add_ranks(rank_of(*member));
    all.add_counts(std::ssize(values));
    gathered.values.insert(gathered.values.end(), values.begin(), values.end());
    calls.push_back(fmt::format("trainer {} is in {}", rank_of(*member), member->meet()->call()));
    conflict |= member->meet()->call() != meet.call();
  }
  if (conflict) all.set_error("the trainers' joint calls conflict: " + join_some(calls, "; "));
  if (meet.ends_pass()) stopping_ = false;
  has_met_ = true;
  // If the leader is missing, the others will start the call again.
  if (leader_ && std::ranges::count(present, &members_[*leader_]) > 0) leader_.reset();
  if (meet.to_first_only() && !conflict) leader_ = rank_of(*present[0]);
  for (Member* member : present) {
    Message reply = reply_to(*member);
    reply.header.mutable_reply()->MergeFrom(all);
    if (!conflict && (member == present[0] || !meet.to_first_only())) {
      reply.values = gathered.values;
    }
    respond(*member, std::move(reply));
  }
}

bool ServedPlan::move_lines() {
  bool moved = false;
  for (Member& member : members_) {
    for (; !member.request && !member.line.empty(); moved = true) {
      begin(member, std::move(member.line.front()));
      member.line.pop_front();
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
  } while (move_lines());
}

void ServedPlan::decide() {
  if (!sync_) advance_async();
  const auto is_awaited = [](const Member& member) { return member.counts() && !member.request; };
  if (std::ranges::none_of(members_, &Member::counts)) return;
  if (std::ranges::any_of(members_, is_awaited)) return;
  if (std::ranges::none_of(members_, &Member::exchange)) {
    hold_meeting();
  } else if (sync_) {
    step_together();
  }
}

std::string ServedPlan::describe_wait(const std::function<std::string(int)>& condition) const {
  auto waiter = std::ranges::find_if(members_, &Member::exchange);
  const bool stepping = waiter != members_.end();
  if (!stepping) waiter = std::ranges::find_if(members_, &Member::meet);
  std::string tensors = combiner_.describe_wait(condition);
  if (waiter == members_.end()) return tensors;
  const bool held_by_lead = waiter->applied_at.has_value();
  Names debts;
  for (const Member& member : members_) {
    if (!member.counts() || member.request || (held_by_lead && member.lead > least_lead()))
      continue;
    if (stepping && !sync_ && !held_by_lead && member.state != State::kExpected) continue;
    const int rank = rank_of(member);
    const Names owed = stepping && sync_ ? shard_.inputs_from(rank * replicas_) : Names();
    debts.push_back(fmt::format(
        "{}trainer {}, which {}{}", owed.empty() ? "" : join_some(owed, ", ") + " from ", rank,
        condition(rank), member.state == State::kExpected ? " and has not joined" : ""));
  }
  const std::string call = !stepping      ? waiter->meet()->call()
                           : held_by_lead ? "max_lead"
                                          : fmt::format("step {}", shard_.step() + 1);
  return fmt::format("after {} steps, {} awaits {}{}", shard_.step(), call, join_some(debts, "; "),
                     tensors.empty() ? "" : "; " + tensors);
}

std::string ServedPlan::describe_member(int rank) const {
  const Member& member = members_[rank];
  std::string doing = "is at work";
  if (member.state == State::kExpected) doing = "has not joined";
  if (member.state == State::kLeft) doing = "has left";
  if (member.state == State::kLost) doing = "was lost";
  if (member.exchange() != nullptr) doing = "waits in a step";
  if (member.meet() != nullptr) doing = "waits in " + member.meet()->call();
  return fmt::format("has taken {} steps and {}", member.steps, doing);
}

}  // namespace cleave
