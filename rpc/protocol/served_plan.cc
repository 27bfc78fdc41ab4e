#include "rpc/protocol/served_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>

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
                       const OpRegistry& registry, Respond respond, std::function<Seconds()> clock)
    : shard_(std::move(program), registry),
      fingerprint_(shard_.program().attrs.get<std::string>("plan")),
      description_(std::move(description)),
      sync_(shard_.program().attrs.get<std::string>("mode") == "sync"),
      replicas_(replicas_of(shard_.program(), processes)),
      respond_(std::move(respond)),
      clock_(std::move(clock)),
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

bool ServedPlan::has_members() const { return std::ranges::any_of(members_, &Member::counts); }

bool ServedPlan::is_led() const { return leader_ && has_members(); }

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
  if (returning && least_lead() != std::numeric_limits<int64_t>::max()) member.lead = least_lead();
  member.state = State::kActive;
  member.longest_line = std::min(join.line(), kLongestLine);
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
  if (member.longest_line > 0 && member.request) return;
  member = {.state = State::kLeft, .steps = member.steps};
}

void ServedPlan::lose(int rank) {
  Member& member = members_[rank];
  combiner_.drop(rank, "was lost");
  if (!member.counts()) return;
  member = {.state = State::kLost, .steps = member.steps};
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
  if (exchange.has_verdict() != member.tried.has_value()) fail("a verdict must follow a trial");
  if (member.tried) {
    member.request = std::exchange(member.tried, std::nullopt);
    wire::Request& push = *member.request->header.mutable_request();
    push.set_id(request.header.request().id());
    *push.mutable_exchange()->mutable_verdict() = exchange.verdict();
    return;
  }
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
  progress.set_unsaved(ledger_.unsaved);
  progress.set_save_due(schedule_.is_due());
  if (leader_) {
    for (const Member& member : members_) {
      if (member.idle) progress.add_idle(rank_of(member));
    }
  }
  progress.set_huge(shard_.guard().has_met_huge_values());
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
  if (!sync_ && saves_ && (member.applied_at || member.meet() != nullptr))
    member.answered_at = clock_();
  member.request.reset();
  member.applied_at.reset();
  member.overflow.clear();
  respond_(rank_of(member), std::move(reply));
}

void ServedPlan::answer_exchange(Member& member, bool report) {
  if (!member.request) return;
  Message reply = reply_to(member);
  wire::Progress& progress = *reply.header.mutable_reply()->mutable_progress();
  progress.set_applied_at(member.applied_at.value_or(0));
  progress.set_stop(stopping_ && member.applied_at);
  progress.set_report(report);
  progress.set_overflow(member.overflow);
  reply.bfloat16 = member.exchange()->bfloat16();
  try {
    reply.values = shard_.answer(*member.exchange(), member.request->values);
  } catch (const std::exception& error) {
    reply.header.mutable_reply()->set_error(error.what());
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
      shard_.take(push, values);
      if (!sync_) shard_.run(phase);
    }
  }
  if (sync_) shard_.run(phase);
}

bool ServedPlan::apply(std::span<Member* const> members) {
  const wire::Exchange& first = *members.front()->exchange();
  const bool is_step = first.phase() == kStepPhase;
  const bool huge =
      std::ranges::any_of(members, [](Member* one) { return one->exchange()->huge(); });
  const int64_t step = shard_.step();
  std::string overflow = first.verdict().overflow();
  try {
    if (is_step && overflow.empty() && (huge || shard_.guard().has_met_huge_values())) {
      overflow = shard_.try_out([&] { run_pushes(members, true); });
    }
    // A trainer whose pushes wait in line does not stay to hear of a trial.
    if (is_step && huge && !first.has_verdict() && shard_.place().pservers > 1 &&
        members.front()->longest_line == 0) {
      for (Member* member : members) {
        Message reply = reply_to(*member);
        reply.header.mutable_reply()->set_tried(true);
        reply.header.mutable_reply()->mutable_progress()->set_overflow(overflow);
        member->tried = std::move(member->request);
        respond(*member, std::move(reply));
      }
      return false;
    }
    overflow.empty() ? run_pushes(members, false) : shard_.drop_inputs();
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
    ++member->lead;
    ledger_.samples += std::clamp<int64_t>(member->exchange()->samples(), 0, INT32_MAX);
    ledger_.note_step();
    const wire::Request& request = member->request->header.request();
    if (request.has_position()) ledger_.passes.record(request.position());
  }
  if (is_step && saves_) schedule_.note_steps(step, shard_.step(), shard_.bytes(), clock_());
  if (over_limit_) halt(over_limit_());
  return true;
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
  if (!apply(stepping)) return;
  for (Member* member : stepping) answer_exchange(*member, report);
}

bool ServedPlan::hand_over_to_last_save() {
  const auto first = std::ranges::find_if(
      members_, [](const Member& one) { return one.meet() != nullptr && one.meet()->last(); });
  if (first == members_.end()) return false;
  // No sync step can be applied without that trainer. Async ones must come to rest.
  frozen_ = sync_ || std::ranges::all_of(members_, [](const Member& member) {
              return !member.counts() || member.meet() != nullptr;
            });
  if (frozen_) respond(*first, reply_to(*first));
  return true;
}

bool ServedPlan::do_without_the_idle() {
  if (sync_ || !schedule_.is_due()) return false;
  const Seconds long_ago = clock_() - idle_after_;
  if (std::ranges::any_of(members_, [&](const Member& member) {
        return member.counts() &&
               (member.request ? member.meet() == nullptr : member.answered_at > long_ago);
      })) {
    return false;
  }
  const std::vector<Member*> present = next_to_meet();
  if (present.empty() || !std::ranges::all_of(present, [](const Member* one) {
        return one->meet()->needs_no_idle();
      })) {
    return false;
  }
  for (Member& member : members_) member.idle = member.counts() && !member.request;
  return true;
}

void ServedPlan::count_idle_pushes(const wire::Command& command, wire::Reply& reply) const {
  for (const uint32_t rank : command.idle()) reply.add_counts(members_.at(rank).steps);
}

void ServedPlan::check_stayed_idle(const wire::Command& commit) {
  if (commit.idle().empty()) return;
  for (int i = 0; i < commit.pushes_size(); ++i) {
    const uint32_t rank = commit.idle(i % commit.idle_size());
    if (commit.pushes(i) == members_.at(rank).steps) continue;
    // It may only have slow steps, so the next try waits longer for it.
    idle_after_ *= 4;
    schedule_.try_again();
    fail("trainer {} pushed in the middle of the save", rank);
  }
}

std::vector<ServedPlan::Member*> ServedPlan::next_to_meet() {
  const auto place = [](const Member* member) {
    return std::pair(-int64_t{member->meet()->urgency()}, member->meet()->number());
  };
  std::vector<Member*> present;
  for (Member& member : members_) {
    if (member.meet() == nullptr) continue;
    if (!present.empty() && place(&member) < place(present[0])) present.clear();
    if (present.empty() || place(&member) == place(present[0])) present.push_back(&member);
  }
  return present;
}

bool ServedPlan::wake_for_event() {
  bool woken = false;
  for (Member& member : members_) {
    if (member.meet() == nullptr || !member.meet()->ends_pass()) continue;
    if (std::exchange(member.has_had_event, true)) continue;
    Message reply = reply_to(member);
    reply.header.mutable_reply()->mutable_progress()->set_report(true);
    respond(member, std::move(reply));
    woken = true;
  }
  return woken;
}

// Only pserver 0 is told positions.
void ServedPlan::end_round(std::span<Member* const> present, wire::Reply& all) {
  stopping_ = false;
  std::map<std::string, std::vector<int>> readers;
  bool finished = true;
  for (const Member* member : present) {
    const wire::Position& position = member->request->header.request().position();
    finished &= position.finished();
    if (!position.source().empty()) readers[position.source()].push_back(rank_of(*member));
  }
  if (readers.size() > 1) {
    all.set_error(fmt::format(
        "trainers {} and {} train on different datasets, and so on only a share of each. Give all "
        "the same one, with the same options: it deals itself out. To give each its own, pass "
        "dataset.batches()",
        readers.begin()->second[0], readers.rbegin()->second[0]));
  } else if (finished && !readers.empty()) {
    const auto& [source, ranks] = *readers.begin();
    all.mutable_progress()->set_dealt_again(ledger_.passes.end_round(source, ranks));
  }
}

void ServedPlan::hold_meeting() {
  for (Member& member : members_) member.lead = 0;
  const std::vector<Member*> present = next_to_meet();
  if (present[0]->meet()->in_callback() && wake_for_event()) return;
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
  for (const Member& member : members_) {
    if (member.state == State::kLost) all.mutable_progress()->add_lost(rank_of(member));
  }
  if (meet.ends_pass()) end_round(present, all);
  calls_made_ = std::max(calls_made_, meet.number());
  // If the leader is missing, the others will start the call again.
  if (leader_ && std::ranges::count(present, &members_[*leader_]) > 0) {
    leader_.reset();
    schedule_.end_save(clock_());
    for (Member& member : members_) member.idle = false;
  }
  if (meet.saves()) schedule_.begin_save(clock_());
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
  if (frozen_) return;
  if (!sync_) advance_async();
  if (hand_over_to_last_save()) return;
  const auto is_awaited = [](const Member& member) { return member.counts() && !member.request; };
  const auto is_needed = [&](const Member& member) { return is_awaited(member) && !member.idle; };
  if (std::ranges::none_of(members_, [](const Member& one) { return one.request.has_value(); }))
    return;
  if (std::ranges::any_of(members_, is_needed) && !do_without_the_idle()) return;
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
