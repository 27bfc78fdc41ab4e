// How a Pserver gives trainers up, and hears from the others of those that they have.
#include <algorithm>

#include "rpc/server/pserver.h"
#include "rpc/wire/changes.h"

namespace cleave {

bool Pserver::goes_on_without(int rank) const {
  const auto knows = [&](const auto& at) {
    return at.second->has_member(rank) || at.second->has_lost(rank);
  };
  return (members_.is_newcomer(rank) || std::ranges::any_of(plans_, knows)) &&
         std::ranges::none_of(plans_, [](const auto& at) {
           return at.second->is_sync() && !at.second->has_stand_ins();
         });
}

bool Pserver::can_lose(int rank) const {
  const bool needs_another =
      !members_.is_newcomer(rank) && std::ranges::any_of(plans_, [](const auto& at) {
        return at.second->is_sync() && !at.second->is_closing();
      });
  return goes_on_without(rank) &&
         (needs_another ? members_.count(MemberState::kPresent) > 1
                        : members_.count(MemberState::kLost) + 1 < members_.size());
}

bool Pserver::has_stand_ins() const {
  return !plans_.empty() &&
         std::ranges::all_of(plans_, [](const auto& at) { return at.second->has_stand_ins(); });
}

void Pserver::lose(int rank, const std::string& reason, bool is_planned) {
  leavers_.erase(rank);
  wire::Change change;
  change.set_rank(rank);
  change.set_incarnation(members_.incarnation(rank));
  change.set_reason(reason);
  change.set_is_planned(is_planned);
  add_change(changes_, change);
  Message news;
  *news.header.mutable_changes()->add_changes() = std::move(change);
  // It passes that on before it hangs up, which the other pservers would take for its death.
  if (is_planned) network_->send(members_.link(rank), news);
  // It must not take this for the job's failure, and pass that on.
  Message last;
  last.header.set_expelled(
      fmt::format("trainer {} {}, and the job goes on without it", rank, reason));
  network_->send(members_.link(rank), std::move(last));
  members_.give_up(rank, MemberState::kLost);
  for_each_plan([&](ServedPlan& plan) {
    plan.lose(rank);
    plan.note_changes();
  });
  progress_at_ = network_->now();
  if (!options_.is_coordinator()) return;
  // Even with no step to interrupt, or the other pservers would count on it when it wakes.
  members_.send_to_all(news);
  const bool is_whole = std::ranges::all_of(
      plans_, [](const auto& at) { return at.second->is_sync() || at.second->has_stand_ins(); });
  Message warning;
  warning.header.set_warning(fmt::format(
      "trainer {} {}. The job goes on without it{}", rank, reason,
      is_whole ? ", and no step is lost" : ": part of its last batch may have been applied"));
  members_.send_to_all(warning);
  if (!options_.embedded) network_->report(name() + ": " + warning.header.warning());
}

void Pserver::take_changes(const wire::Changes& changes) {
  for (const wire::Change& change : changes.changes()) {
    if (std::cmp_greater_equal(change.rank(), members_.size()) || !add_change(changes_, change))
      continue;
    const auto rank = static_cast<int>(change.rank());
    const bool is_here = members_.state(rank) == MemberState::kPresent &&
                         members_.incarnation(rank) == change.incarnation();
    if (is_here && !change.returns()) lose(rank, change.reason());
    if (is_here && change.returns() && plans_.contains(change.plan()))
      plans_.at(change.plan())->admit(rank);
    for_each_plan([](ServedPlan& plan) { plan.note_changes(); });
  }
}

// Only the coordinator does this, so that a cut between two processes has one victim.
void Pserver::give_up_the_silent() {
  if (!options_.is_coordinator() || members_.count(MemberState::kPresent) < 2 || !has_stand_ins())
    return;
  const Seconds limit = options_.limits.failover();
  std::optional<int> silent;
  int heard = 0;
  for (int rank = 0; rank < members_.size(); ++rank) {
    if (members_.state(rank) != MemberState::kPresent) continue;
    const Seconds silence = network_->health(members_.link(rank)).silence;
    heard += silence < limit / 2 ? 1 : 0;
    if (silence >= limit) silent = rank;
  }
  // If it hears few, it is this pserver that is cut off. Its links then come back one by one.
  if (2 * heard < members_.count(MemberState::kPresent) - 1) cut_off_at_ = network_->now();
  if (!silent || network_->now() < cut_off_at_ + (limit / 2) || !can_lose(*silent)) return;
  options_.tell_launcher("expelled", "trainer", *silent);
  lose(*silent, fmt::format("is dead: it has answered no heartbeat for {:g} s", limit));
}

// A trainer goes only once another has shown since that it is alive, and is not leaving too. So a
// signal to all of them, or to the last one that lives, ends in a save.
void Pserver::decide_on_drains() {
  std::erase_if(leavers_,
                [&](const auto& at) { return members_.state(at.first) != MemberState::kPresent; });
  if (leavers_.empty()) return;
  const int rank = leavers_.begin()->first;
  const Seconds waited = network_->now() - leavers_.begin()->second.since;
  const Seconds for_the_others_signals = options_.limits.failover() / 8;
  bool has_heir = false;
  bool has_heard_one = false;
  for (int other = 0; other < members_.size(); ++other) {
    const auto takes_part = [&](const auto& at) {
      return at.second->has_member(other) && !at.second->is_returning(other);
    };
    if (leavers_.contains(other) || std::ranges::none_of(plans_, takes_part)) continue;
    has_heir = true;
    has_heard_one |=
        network_->health(members_.link(other)).silence < waited - for_the_others_signals;
  }
  if (has_heir && has_stand_ins() && !stop_at_) {
    if (has_heard_one) send_away(rank);
    return;
  }
  for (const auto& [leaving, leaver] : std::exchange(leavers_, {})) {
    for_each_plan([&reason = leaver.reason](ServedPlan& plan) { plan.halt(reason); });
    Message reply;
    reply.as_reply().set_id(leaver.request);
    network_->send(members_.link(leaving), std::move(reply));
  }
}

void Pserver::send_away(int rank) {
  options_.tell_launcher("drained", "trainer", rank);
  lose(rank, "was told to stop", true);
}

}  // namespace cleave
