// What a pserver tells of itself: in a long wait, to `cleave status`, and to its monitoring.
#include <fmt/format.h>

#include <algorithm>

#include "rpc/server/pserver.h"
#include "rpc/wire/description.h"

namespace cleave {

PlanFigures ServedPlan::figures(uint64_t number) const {
  return {.number = number,
          .steps = blocks_.step(),
          .samples = ledger_.samples,
          .saved_step = ledger_.saved_step,
          .waiting = std::ssize(roster_[kWaiting]),
          .tables = blocks_.table_figures()};
}

std::string ServedPlan::describe_wait(const std::function<std::string(int)>& condition) const {
  auto waiter = std::ranges::find_if(members_, &Member::exchange);
  const bool stepping = waiter != members_.end();
  if (!stepping) waiter = std::ranges::find_if(members_, &Member::barrier);
  std::string tensors = combiner_.describe_wait(condition);
  if (waiter == members_.end()) return tensors;
  const bool too_far_ahead = waiter->applied_at.has_value();
  Names debts;
  for (const Member& member : members_) {
    if (!member.counts() || member.request ||
        (too_far_ahead && member.async_steps > slowest_steps()))
      continue;
    if (stepping && !sync_ && !too_far_ahead && member.state != State::kExpected) continue;
    const int rank = rank_of(member);
    const Names owed = stepping && sync_ ? blocks_.inputs_from(rank * replicas_) : Names();
    debts.push_back(fmt::format(
        "{}trainer {}, which {}{}", owed.empty() ? "" : join_some(owed, ", ") + " from ", rank,
        condition(rank), member.state == State::kExpected ? " and has not joined" : ""));
  }
  const std::string call = !stepping       ? waiter->barrier()->call()
                           : too_far_ahead ? "max_lead"
                                           : fmt::format("step {}", blocks_.step() + 1);
  return fmt::format("after {} steps, {} awaits {}{}", blocks_.step(), call, join_some(debts, "; "),
                     tensors.empty() ? "" : "; " + tensors);
}

std::string ServedPlan::describe_member(int rank) const {
  const Member& member = members_[rank];
  std::string doing = "is at work";
  if (member.state == State::kExpected) doing = "has not joined";
  if (member.state == State::kLeft) doing = "has left";
  if (member.state == State::kLost) doing = "was lost";
  if (member.state == State::kReturning)
    doing = member.goal == goal_ ? "has a new process that waits to take part"
                                 : "has a new process on its way";
  if (sync_ && member.is_absent()) doing += "; another computes its batches";
  if (member.exchange() != nullptr) doing = "waits in a step";
  if (member.barrier() != nullptr) doing = "waits in " + member.barrier()->call();
  return fmt::format("has taken {} steps and {}", member.steps, doing);
}

std::string Pserver::describe_wait() const {
  Names waits;
  if (work_) waits.push_back("it is " + work_->name);
  for (const auto& [number, plan] : plans_) {
    if (is_busy(number)) continue;
    std::string wait = plan->describe_wait([&](int rank) { return members_.condition(rank); });
    if (!wait.empty()) waits.push_back(std::move(wait));
  }
  if (!waits.empty()) return join_some(waits, "; ");
  Names missing = coordinator_.missing();
  if (missing.empty()) missing = members_.awaited();
  if (!missing.empty())
    return fmt::format("it awaits {}, which never came", fmt::join(missing, ", "));
  if (members_.size() > 0) return {};
  return "it awaits its first trainer, which never came";
}

std::string Pserver::describe_status() const {
  const std::string wait = describe_wait();
  std::string text =
      fmt::format("{}: last progress {:.1f} s ago; {}\n", name(), network_->now() - progress_at_,
                  wait.empty() ? "nobody waits" : wait);
  text += coordinator_.describe_addresses();
  for (const auto& [number, plan] : plans_) {
    if (is_busy(number)) {
      text += fmt::format("plan {} waits for that\n", number);
      continue;
    }
    text += fmt::format("plan {} ({}) is at step {}\n", number, plan->is_sync() ? "sync" : "async",
                        plan->blocks().step());
    for (const std::string& table : plan->blocks().describe_tables()) text += "  " + table + "\n";
    for (int rank = 0; rank < members_.size(); ++rank) {
      text += fmt::format("  trainer {} {}\n", rank, plan->describe_member(rank));
    }
  }
  return text;
}

PserverFigures Pserver::figures() {
  PserverFigures figures{.index = knows_place_ ? std::optional(options_.index) : std::nullopt,
                         .address = options_.address,
                         .idle = network_->now() - progress_at_,
                         .trainers = {{"awaited", members_.count(MemberState::kAwaited)},
                                      {"present", members_.count(MemberState::kPresent)},
                                      {"left", members_.count(MemberState::kLeft)},
                                      {"lost", members_.count(MemberState::kLost)}}};
  for (const auto& [number, plan] : plans_) {
    PlanFigures& known = last_figures_[number];
    known = is_busy(number) ? known : plan->figures(number);
    known.number = number;
    figures.plans.push_back(known);
  }
  return figures;
}

}  // namespace cleave
