#include "rpc/server/served_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "framework/base/thread_pool.h"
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
                       const OpRegistry& registry, const TableStorage& storage,
                       Surroundings surroundings, ShardSaverOptions saving)
    : blocks_(std::move(program), registry, storage),
      fingerprint_(blocks_.program().attrs.get<std::string>("plan")),
      description_(std::move(description)),
      sync_(blocks_.program().attrs.get<std::string>("mode") == "sync"),
      replicas_(replicas_of(blocks_.program(), processes)),
      around_(std::move(surroundings)),
      members_(processes),
      roster_(processes),
      ranked_at_(processes),
      combiner_(processes, around_.respond),
      saver_(std::move(saving)) {
  // One pserver is enough to hold a trainer back.
  if (blocks_.program().attrs.has("max_lead") && is_coordinator()) {
    max_lead_ = blocks_.program().attrs.get<int64_t>("max_lead");
  }
  for (const Member& member : members_) file(member);
}

void ServedPlan::file(const Member& member) {
  const int rank = rank_of(member);
  Roster<Group>::Groups groups;
  groups[kExpected] = member.state == State::kExpected;
  groups[kCounting] = member.counts();
  groups[kLeft] = member.state == State::kLeft;
  groups[kNeeded] = member.counts() && !member.request && !member.idle;
  groups[kIdle] = member.idle;
  groups[kWaiting] = member.request.has_value();
  groups[kExchanging] = member.exchange() != nullptr;
  groups[kUnapplied] = !sync_ && member.exchange() != nullptr && !member.applied_at;
  groups[kLastSave] = member.barrier() != nullptr && member.barrier()->last();
  groups[kMending] = member.request && member.request->header.request().has_mend();
  groups[kMovable] = !member.request && (!member.queue.empty() || member.leaves);
  roster_.file(rank, groups);
  if (!max_lead_) return;
  const std::pair before(std::exchange(ranked_at_[rank], member.async_steps), rank);
  racing_.erase(before);
  held_.erase(before);
  if (member.counts() && member.barrier() == nullptr) racing_.emplace(member.async_steps, rank);
  if (member.applied_at) held_.emplace(member.async_steps, rank);
}

std::vector<ServedPlan::Member*> ServedPlan::members_in(Group group) {
  std::vector<Member*> members;
  members.reserve(roster_[group].size());
  for (const int rank : roster_[group]) members.push_back(&members_[rank]);
  return members;
}

bool ServedPlan::is_over() const {
  if (roster_[kLeft].size() == members_.size()) return true;
  return sync_ && !has_members() && !roster_[kLeft].empty() && !owes_a_save() &&
         std::ranges::count(members_, State::kReturning, &Member::state) == 0;
}

bool ServedPlan::has_members() const { return !roster_[kCounting].empty(); }

bool ServedPlan::has_leader() const { return leader_ && has_members(); }

int ServedPlan::rank_of(const Member& member) const {
  return static_cast<int>(&member - members_.data());
}

std::vector<int> ServedPlan::living() const {
  std::vector<int> ranks;
  for (const Member& member : members_) {
    if (sync_ || member.state != State::kLost) ranks.push_back(rank_of(member));
  }
  return ranks;
}

void ServedPlan::join(int rank, uint64_t incarnation, const wire::Join& join) {
  Member& member = members_[rank];
  if (has_member(rank) || member.state == State::kLeft) {
    fail("trainer {} has joined this plan before", rank);
  }
  const bool returning = member.state == State::kLost;
  if (returning && slowest_steps() != std::numeric_limits<int64_t>::max())
    member.async_steps = slowest_steps();
  member.state = returning && sync_ ? State::kReturning : State::kActive;
  member.incarnation = incarnation;
  member.longest_queue = std::min(join.queue(), kLongestQueue);
  file(member);
  roll_call_ |= join.roll_call();
  if (join.saves() && !std::exchange(saves_, true)) {
    schedule_ = {join.save_steps(), join.save_seconds()};
  }
}

bool ServedPlan::leave_if_saved(int rank, bool ends_well) {
  const bool is_last = !is_returning(rank) && roster_[kCounting].size() == 1;
  if (is_last && ledger_.unsaved) return false;
  if (is_last && ends_well && halt_.empty()) ledger_.close();
  leave(rank);
  return true;
}

void ServedPlan::leave(int rank) {
  Member& member = members_[rank];
  // The others go on computing its share.
  if (sync_ && (is_returning(rank) || has_lost(rank))) return lose(rank);
  combiner_.drop(rank, "has left");
  if (save_ && save_->first == rank) end_save();
  member.leaves = is_closing_ = true;
  if (member.longest_queue > 0 && member.request) return;
  member = {.state = State::kLeft, .steps = member.steps};
  file(member);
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
  const bool mends = request.header.request().has_mend();
  if (is_returning(rank) &&
      (!request.header.request().has_exchange() || !exchange.pushes().empty()))
    fail("trainer {} can return to a sync job only in a call of train on a dataset", rank);
  if (!mends && exchange.has_verdict() != member.tried.has_value())
    fail("a verdict must follow a trial");
  if (!mends && member.tried) {
    member.request = std::exchange(member.tried, std::nullopt);
    wire::Request& push = member.request->as_request();
    push.set_id(request.header.request().id());
    *push.mutable_exchange()->mutable_verdict() = exchange.verdict();
    if (!interrupt_if_stale(member)) file(member);
    return;
  }
  if (exchange.pushes_size() > replicas_ * (exchange.goal() == 0 ? 1 : trainers())) {
    fail("there are {} pushes from {} replicas", exchange.pushes_size(), replicas_);
  }
  if (request.header.request().has_exchange()) blocks_.check(exchange, request.values);
  if (exchange.has_stand_in()) return stand_in(rank, std::move(request));
  if (exchange.goal() != 0 || !exchange.pushes().empty()) goal_ = exchange.goal();
  if (member.request) {
    member.queue.push_back(std::move(request));
  } else {
    begin(member, std::move(request));
  }
}

void ServedPlan::begin(Member& member, Message request) {
  member.request = std::move(request);
  if (interrupt_if_stale(member)) return;
  if (member.exchange() != nullptr && member.exchange()->pushes().empty()) {
    answer_exchanges(std::array{&member}, false);
  } else {
    file(member);
  }
}

void ServedPlan::fill(wire::Progress& progress) const {
  progress.set_step(blocks_.step());
  progress.set_samples(ledger_.samples);
  progress.set_saved_step(ledger_.saved_step);
  progress.set_unsaved(ledger_.unsaved);
  progress.set_save_due(schedule_.is_due());
  if (leader_) progress.mutable_idle()->Add(roster_[kIdle].begin(), roster_[kIdle].end());
  progress.set_spills(blocks_.spills());
  progress.set_huge(blocks_.guard().has_met_huge_values());
  if (!sync_) progress.set_halt(halt_);
}

Message ServedPlan::reply_to(const Member& member) const {
  Message reply;
  reply.as_reply().set_id(member.request ? member.request->header.request().id() : 0);
  wire::Progress& progress = *reply.as_reply().mutable_progress();
  fill(progress);
  // Sync trainers must all halt after the same step, so they hear of it only together.
  if (!member.applied_at && member.barrier() == nullptr) return reply;
  progress.set_halt(halt_);
  list_returning(progress);
  return reply;
}

void ServedPlan::release(Member& member) {
  if (!sync_ && saves_ && (member.applied_at || member.barrier() != nullptr))
    member.answered_at = around_.clock();
  member.request.reset();
  member.applied_at.reset();
  member.overflow.clear();
  file(member);
}

void ServedPlan::respond(Member& member, Message reply) {
  release(member);
  around_.respond(rank_of(member), std::move(reply));
}

void ServedPlan::answer_exchanges(std::span<Member* const> members, bool report) {
  std::vector<const Message*> requests;
  std::vector<Message> replies;
  requests.reserve(members.size());
  replies.reserve(members.size());
  for (const Member* member : members) {
    requests.push_back(&*member->request);
    Message& reply = replies.emplace_back(reply_to(*member));
    wire::Progress& progress = *reply.as_reply().mutable_progress();
    progress.set_applied_at(member->applied_at.value_or(0));
    progress.set_stop(stopping_ && member->applied_at);
    progress.set_report(report || (member->applied_at && member->exchange()->report()));
    progress.set_overflow(member->overflow);
    reply.bfloat16 = member->exchange()->bfloat16();
  }
  try {
    for (size_t i = 0; std::vector<Value>& values : blocks_.answer(requests)) {
      replies[i++].values = std::move(values);
    }
  } catch (const std::exception& error) {
    if (members.size() > 1) {  // which need not all be at fault
      for (Member* member : members) answer_exchanges(std::array{member}, report);
      return;
    }
    refuse(replies[0].as_reply(), error.what());
  }
  for (size_t i = 0; Member* member : members) {
    const Message& reply = replies[i++];
    const wire::Exchange& exchange = *member->exchange();
    if (sync_ && exchange.goal() != 0 && !exchange.inference() && blocks_.place().pservers > 1 &&
        reply.header.reply().status() == wire::OK) {
      member->told.add(*member->request, reply.values);
    }
    release(*member);
  }
  parallel_for(std::ssize(members), [&](int64_t i, int /*slot*/) {
    around_.respond(rank_of(*members[i]), std::move(replies[i]));
  });
}

// In sync mode all the pushes make one step, and in async mode each is one.
void ServedPlan::run_pushes(const Pushes& pushes, bool trial) {
  const std::string& phase = pushes.front().second->header.request().exchange().phase();
  for (const auto& [rank, request] : pushes) {
    const wire::Exchange& exchange = request->header.request().exchange();
    if (exchange.phase() != phase) fail("the phases '{}' and '{}' met", phase, exchange.phase());
    std::vector<Value> copies = trial ? request->values : std::vector<Value>();
    std::span<Value> values = trial ? copies : request->values;
    for (const wire::Push& push : exchange.pushes()) {
      blocks_.take(push, values);
      if (!sync_) blocks_.run(phase);
    }
  }
  if (sync_) blocks_.run(phase);
}

void ServedPlan::count_step(const Pushes& pushes, int64_t step) {
  last_step_.set_number(last_step_.number() + 1);
  last_step_.clear_pushes();
  is_closing_ = false;
  for (const auto& [rank, message] : pushes) {
    const wire::Request& request = message->header.request();
    Member& member = members_[rank];
    ++member.steps;
    ++member.async_steps;
    member.told_before = std::exchange(member.told, {});
    stopping_ |= request.exchange().stop();
    ledger_.samples += std::clamp<int64_t>(request.exchange().samples(), 0, INT32_MAX);
    ledger_.note_step();
    bool is_stream = false;
    for (const wire::Position& position : request.positions()) {
      if (is_coordinator()) ledger_.passes.record(position);
      is_stream |= !position.stream().empty();
    }
    schedule_.follow_stream(is_stream);
    if (sync_ || !request.exchange().has_stand_in()) note_push(rank, request, step);
    file(member);
  }
  unapplied_.clear();
  if (saves_) schedule_.note_steps(step, blocks_.step(), around_.bytes_to_save(), around_.clock());
}

bool ServedPlan::apply(std::span<Member* const> members) {
  const wire::Exchange& first = *members.front()->exchange();
  const bool is_step = first.phase() == kStepPhase;
  const bool huge =
      std::ranges::any_of(members, [](Member* one) { return one->exchange()->huge(); });
  const int64_t step = blocks_.step();
  std::string overflow = first.verdict().overflow();
  Pushes pushes;
  pushes.reserve(members.size());
  for (Member* member : members) pushes.emplace_back(rank_of(*member), &*member->request);
  try {
    if (is_step && overflow.empty() && (huge || blocks_.guard().has_met_huge_values())) {
      overflow = blocks_.try_out([&] { run_pushes(pushes, true); });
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
    // All pservers have the step before, so its values can make room for this one's.
    if (is_step && overflow.empty()) {
      for (Member* member : members) member->told_before = {};
    }
    overflow.empty() ? run_pushes(pushes, false) : blocks_.drop_inputs();
  } catch (const std::exception& error) {
    throw StateLost(fmt::format("step {} failed: {}", step + 1, error.what()));
  }
  ++applies_;
  for (Member* member : members) {
    member->applied_at = step;
    member->overflow = overflow;
    stopping_ |= is_step && member->exchange()->stop();
    file(*member);
  }
  if (is_step && overflow.empty()) count_step(pushes, step);
  halt(around_.over_limit());
  return true;
}

// Only with max_lead does it matter.
int64_t ServedPlan::slowest_steps() const {
  return racing_.empty() ? std::numeric_limits<int64_t>::max() : racing_.begin()->first;
}

void ServedPlan::advance_async() {
  if (roll_call_ && !roster_[kExpected].empty()) return;
  std::vector<Member*> due;
  for (Member* member : members_in(kUnapplied)) {
    if (apply(std::array{member}) && !max_lead_) due.push_back(member);
  }
  for (const auto& [steps, rank] : held_) {
    if (steps - slowest_steps() >= *max_lead_) break;
    due.push_back(&members_[rank]);
  }
  if (!due.empty()) answer_exchanges(due, false);
}

void ServedPlan::step_together() {
  const std::vector<Member*> stepping = members_in(kExchanging);
  if (stepping.front()->exchange()->goal() == 0 &&
      roster_[kCounting].size() + roster_[kLeft].size() < members_.size()) {
    const auto lost = std::ranges::find_if(members_, &Member::is_absent);
    fail("trainer {} is dead, and no other process can compute batches that are its own",
         rank_of(*lost));
  }
  const bool report =
      std::ranges::any_of(stepping, [](Member* one) { return one->exchange()->report(); });
  goals_differ_ |=
      std::ranges::any_of(stepping, [&](Member* one) { return one->exchange()->goal() != goal_; });
  if (apply(stepping)) answer_exchanges(stepping, report);
}

bool ServedPlan::advance_queues() {
  const std::vector<Member*> movable = members_in(kMovable);
  for (Member* member : movable) {
    while (!member->request && !member->queue.empty()) {
      Message request = std::move(member->queue.front());
      member->queue.pop_front();
      begin(*member, std::move(request));
    }
    if (!member->request && member->leaves) leave(rank_of(*member));
  }
  return !movable.empty();
}

void ServedPlan::advance() {
  do {
    decide();
  } while (advance_queues());
}

void ServedPlan::decide() {
  if (frozen_) return;
  if (!roster_[kMending].empty()) answer_menders();
  if (!sync_) advance_async();
  if (hand_over_to_last_save()) return;
  if (!roster_[kMending].empty()) return;
  if (roster_[kWaiting].empty() || (!roster_[kNeeded].empty() && !do_without_the_idle())) return;
  if (roster_[kExchanging].empty()) {
    release_barrier();
  } else if (sync_) {
    step_together();
  }
}

}  // namespace cleave
