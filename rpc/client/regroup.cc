// How a PlanClient goes on once a trainer has been lost, or has returned.
#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "framework/base/error.h"
#include "rpc/client/plan_client.h"
#include "rpc/cluster/coordinator.h"

namespace cleave {

void PlanClient::regroup() {
  if (is_waiting_to_return_) return;
  // The position is for the request that was interrupted.
  std::vector<wire::Position> positions = std::exchange(positions_, {});
  do {
    changes_ = session_->count_changes();
  } while (!mend());
  positions_ = std::move(positions);
}

void PlanClient::regroup_if_due() {
  if (changes_ != session_->count_changes() || returning_) regroup();
}

bool PlanClient::mend() {
  Message request;
  request.as_request().mutable_mend();
  const Replies standings = collect(to_all(request), "regrouping");
  if (standings.is_interrupted) return false;
  // For each of those that count their steps apart: the fewest, and the last of the most.
  std::map<uint64_t, std::pair<int64_t, wire::Applied>> spans;
  for (const Message& reply : standings.messages) {
    for (const wire::Applied& last : reply.header.reply().standing().last()) {
      auto& [fewest, most] =
          spans.try_emplace(last.incarnation(), last.number(), last).first->second;
      fewest = std::min(fewest, last.number());
      if (last.number() > most.number() || most.pushes().empty()) most = last;
    }
  }
  for (const auto& [incarnation, span] : spans) {
    const auto& [fewest, step] = span;
    if (fewest == step.number()) continue;
    for (const wire::Pushed& pushed : step.pushes()) {
      if (session_->has_lost(pushed.incarnation())) stand_in(step, pushed);
    }
    *request.as_request().mutable_mend()->mutable_finish() = step;
    if (collect(to_all(request), "regrouping").is_interrupted) return false;
  }
  return true;
}

void PlanClient::stand_in(const wire::Applied& step, const wire::Pushed& pushed) {
  wire::StandIn& lost = stand_in_.emplace();
  const absl::Cleanup end = [&] { stand_in_.reset(); };
  lost.set_rank(pushed.rank());
  lost.set_incarnation(pushed.incarnation());
  lost.set_number(step.number());
  lost.set_changes(step.changes());
  std::string cause = "it is not training on that data";
  try {
    if (push_again_ && push_again_(pushed, step.step())) return;
  } catch (const Error& error) {
    cause = error.what();
  }
  session_->abort_and_throw(
      fmt::format("trainer {} is dead, and trainer {} cannot finish its last step: {}",
                  pushed.rank(), session_->rank(), cause));
}

wire::Reply::Rejoined PlanClient::try_to_return(uint64_t call, uint64_t goal) {
  Message request;
  request.as_request().mutable_rejoin()->set_call(call);
  request.as_request().mutable_rejoin()->set_goal(goal);
  wire::Reply::Rejoined rejoined =
      ask_coordinator(request, "returning to the job").header.reply().rejoined();
  if (!rejoined.has_own()) return rejoined;
  is_waiting_to_return_ = false;
  calls_ = rejoined.own().calls_made();
  calls_made_before_ = rejoined.calls_made();
  wire::Change change;
  change.set_rank(session_->rank());
  change.set_incarnation(session_->incarnation());
  admit(change);
  return rejoined;
}

void PlanClient::admit(wire::Change change) {
  change.set_returns(true);
  change.set_plan(plan_);
  wire::Changes changes;
  *changes.add_changes() = std::move(change);
  session_->share_changes(changes);
}

}  // namespace cleave
