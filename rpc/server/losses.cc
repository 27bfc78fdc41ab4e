// How a ServedPlan loses a trainer, finishes the step that it left half applied, and takes a new
// process in its place.
#include <algorithm>

#include "framework/ir/roles.h"
#include "rpc/server/served_plan.h"

namespace cleave {

void ServedPlan::lose(int rank) {
  Member& member = members_[rank];
  combiner_.drop(rank, "was lost");
  if (save_ && save_->first == rank) end_save();
  if (!member.counts() && member.state != State::kReturning) return;
  if (!sync_ && member.state == State::kActive && goal_ != 0) {
    wire::Applied& last = last_of_lost_[member.incarnation] = std::move(member.last_push);
    last.set_incarnation(member.incarnation);
  }
  member = {.state = State::kLost,
            .steps = member.steps,
            .told = std::move(member.told),
            .told_before = std::move(member.told_before)};
  file(member);
}

void ServedPlan::admit(int rank) {
  Member& member = members_[rank];
  if (member.state != State::kReturning) return;
  member.state = State::kActive;
  file(member);
}

wire::TrainCall ServedPlan::describe_now() const {
  wire::TrainCall now;
  now.set_step(blocks_.step());
  now.set_samples(ledger_.samples);
  now.set_epoch(ledger_.passes.latest_epoch());
  now.set_calls_made(calls_made());
  return now;
}

wire::Reply::Rejoined ServedPlan::rejoin(int rank, const wire::Rejoin& rejoin) {
  Member& member = members_[rank];
  wire::Reply::Rejoined rejoined;
  rejoined.set_calls_made(calls_made());
  const bool have_finished = !has_members() && !roster_[kLeft].empty();
  if (have_finished && rejoin.call() > calls_.latest())
    fail("the other trainers have finished the job without this call of train");
  if (have_finished || rejoin.call() < calls_.latest()) {
    *rejoined.mutable_next() = calls_.at(rejoin.call() + 1).value_or(describe_now());
    const wire::TrainCall own = calls_.at(rejoin.call()).value_or(wire::TrainCall());
    rejoined.set_was_stopped(rejoined.next().epoch() < own.last_epoch());
  } else if (!has_members() && rejoin.call() > 0) {
    if (goals_differ_) fail("the trainers that could take it back are lost");
    admit(rank);
  }
  if (member.state == State::kActive)
    *rejoined.mutable_own() = calls_.at(rejoin.call()).value_or(describe_now());
  member.goal = rejoined.has_next() || goals_differ_ ? 0 : rejoin.goal();
  returning_.clear();
  for (const Member& any : members_) {
    if (any.state == State::kReturning && any.goal != 0) returning_.push_back(rank_of(any));
  }
  return rejoined;
}

void ServedPlan::list_returning(wire::Progress& progress) const {
  for (const int rank : returning_) {
    const Member& member = members_[rank];
    if (member.state != State::kReturning || member.goal != goal_) continue;
    wire::Change& change = *progress.add_returning();
    change.set_rank(rank);
    change.set_incarnation(member.incarnation);
    change.set_goal(goal_);
  }
}

bool ServedPlan::interrupt_if_stale(Member& member) {
  if (!member.request) return false;
  const wire::Request& request = member.request->header.request();
  if (std::cmp_greater_equal(request.changes(), around_.changes->changes_size())) return false;
  const bool is_push = !request.exchange().pushes().empty();
  if (!request.has_mend() &&
      !(sync_ ? is_push || request.has_barrier() : goal_ != 0 && request.has_barrier())) {
    return false;
  }
  Message reply;
  reply.as_reply().set_id(request.id());
  reply.as_reply().set_status(wire::INTERRUPTED);
  *reply.as_reply().mutable_changes() = *around_.changes;
  if (request.exchange().phase() == kStepPhase) unapplied_[rank_of(member)] = *member.request;
  respond(member, std::move(reply));
  return true;
}

void ServedPlan::note_changes() {
  for (Member& member : members_) {
    member.had_event_after = -1;  // the pservers may differ in whom they have woken
    interrupt_if_stale(member);
  }
}

void ServedPlan::note_push(int rank, const wire::Request& request, int64_t step) {
  Member& member = members_[rank];
  wire::Applied& last = sync_ ? last_step_ : member.last_push;
  if (!sync_) last.set_number(last.number() + 1);
  if (!sync_) last.clear_pushes();
  if (request.exchange().goal() == 0 || blocks_.place().pservers == 1) return;
  last.set_step(step);
  last.set_changes(request.changes());
  wire::Pushed& pushed = *last.add_pushes();
  pushed.set_rank(rank);
  pushed.set_incarnation(member.incarnation);
  pushed.set_samples(request.exchange().samples());
  *pushed.mutable_positions() = request.positions();
}

void ServedPlan::stand_in(int rank, Message request) {
  const wire::Request& header = request.header.request();
  const wire::StandIn lost = header.exchange().stand_in();
  if (lost.rank() >= members_.size()) fail("there is no trainer {}", lost.rank());
  const bool is_step = header.exchange().phase() == kStepPhase;
  Message reply;
  reply.as_reply().set_id(header.id());
  reply.bfloat16 = header.exchange().bfloat16();
  const Member& member = members_[lost.rank()];
  if (sync_) {
    const bool lags = last_step_.number() < lost.number();
    reply.values = (lags ? member.told : member.told_before).repeat(request, blocks_.scope());
    request.as_request().set_changes(lost.changes());
    if (lags && is_step) unapplied_[static_cast<int>(lost.rank())] = std::move(request);
  } else if (!is_step) {
    reply.values = blocks_.answer(std::array<const Message*, 1>{&request})[0];
  } else if (const auto last = last_of_lost_.find(lost.incarnation());
             last != last_of_lost_.end() && last->second.number() < lost.number()) {
    last->second.set_number(lost.number());
    // They are of the push before. A pserver that had this one from its trainer can describe it.
    last->second.clear_pushes();
    apply_late({{static_cast<int>(lost.rank()), &request}});
  }
  fill(*reply.as_reply().mutable_progress());
  around_.respond(rank, std::move(reply));
}

void ServedPlan::apply_late(const Pushes& pushes) {
  const int64_t step = blocks_.step();
  try {
    // Another pserver has applied its part, so a sync step is known not to overflow.
    if (!sync_ && !blocks_.try_out([&] { run_pushes(pushes, true); }).empty()) return;
    run_pushes(pushes, false);
  } catch (const std::exception& error) {
    throw StateLost(fmt::format("step {} failed: {}", step + 1, error.what()));
  }
  count_step(pushes, step);
}

void ServedPlan::finish_step(const wire::Applied& step) {
  Pushes pushes;
  for (const wire::Pushed& pushed : step.pushes()) {
    const auto found = unapplied_.find(static_cast<int>(pushed.rank()));
    if (found == unapplied_.end() || found->second.header.request().changes() != step.changes())
      return;
    pushes.emplace_back(found->first, &found->second);
  }
  if (pushes.empty()) return;
  apply_late(pushes);
  last_step_ = step;
}

void ServedPlan::answer_menders() {
  for (Member* member : members_in(kMending)) {
    const wire::Applied& step = member->request->header.request().mend().finish();
    if (sync_ && last_step_.number() < step.number()) finish_step(step);
  }
  for (Member* member : members_in(kMending)) {
    const wire::Request& request = member->request->header.request();
    if (sync_ && last_step_.number() < request.mend().finish().number()) continue;
    Message reply;
    reply.as_reply().set_id(request.id());
    fill(*reply.as_reply().mutable_progress());
    wire::Reply::Standing& standing = *reply.as_reply().mutable_standing();
    if (sync_) *standing.add_last() = last_step_;
    for (const auto& [incarnation, last] : last_of_lost_) *standing.add_last() = last;
    member->tried.reset();
    respond(*member, std::move(reply));
  }
}

}  // namespace cleave
