// How a ServedPlan answers the trainers that wait in joint calls.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "rpc/server/served_plan.h"
#include "rpc/wire/description.h"

namespace cleave {

bool ServedPlan::hand_over_to_last_save() {
  if (roster_[kLastSave].empty()) return false;
  Member* first = &members_[*roster_[kLastSave].begin()];
  // No sync step can be applied without that trainer. Async ones must come to rest.
  frozen_ = sync_ ||
            (roster_[kExchanging].empty() && roster_[kWaiting].size() == roster_[kCounting].size());
  if (frozen_) respond(*first, reply_to(*first));
  return true;
}

bool ServedPlan::do_without_the_idle() {
  if (sync_ || !schedule_.is_due() || !roster_[kExchanging].empty()) return false;
  // A leader that is slow is not idle, and the job must not have two.
  if (leader_ && members_[*leader_].counts()) return false;
  const Seconds long_ago = around_.clock() - idle_after_;
  if (std::ranges::any_of(members_, [&](const Member& member) {
        return member.counts() && !member.request && member.answered_at > long_ago;
      })) {
    return false;
  }
  const std::vector<Member*> present = next_barrier();
  if (present.empty() || !std::ranges::all_of(present, [](const Member* one) {
        return one->barrier()->needs_no_idle();
      })) {
    return false;
  }
  idle_in_ = present[0]->barrier()->call();
  for (Member& member : members_) {
    member.idle = member.counts() && !member.request;
    file(member);
  }
  return true;
}

void ServedPlan::count_on_the_idle() {
  for (Member* member : members_in(kIdle)) {
    member->idle = false;
    file(*member);
  }
}

void ServedPlan::begin_save(int leader, Ledger::Save save) {
  save_.emplace(leader, std::move(save));
  if (!has_member(leader)) end_save();
}

std::optional<Ledger::Save> ServedPlan::save_under_way(const std::string& name) const {
  if (!save_ || save_->second.info.save_name != name) return std::nullopt;
  return save_->second;
}

void ServedPlan::end_save() {
  save_.reset();
  schedule_.end_save(around_.clock());
}

void ServedPlan::try_to_save_again() {
  // It may only have slow steps, so the next try waits longer for it.
  idle_after_ *= 4;
  schedule_.try_again();
}

std::vector<ServedPlan::Member*> ServedPlan::next_barrier() {
  const auto place = [](const Member* member) {
    return std::pair(-int64_t{member->barrier()->urgency()}, member->barrier()->number());
  };
  std::vector<Member*> present;
  for (Member& member : members_) {
    if (member.barrier() == nullptr) continue;
    if (!present.empty() && place(&member) < place(present[0])) present.clear();
    if (present.empty() || place(&member) == place(present[0])) present.push_back(&member);
  }
  return present;
}

bool ServedPlan::wake_for_event() {
  bool woken = false;
  for (Member& member : members_) {
    if (member.barrier() == nullptr || !member.barrier()->ends_pass()) continue;
    if (std::exchange(member.had_event_after, applies_) == applies_) continue;
    Message reply = reply_to(member);
    reply.as_reply().mutable_progress()->set_report(true);
    respond(member, std::move(reply));
    woken = true;
  }
  return woken;
}

// Only the coordinator is told positions.
void ServedPlan::end_round(std::span<Member* const> present, wire::Reply& all) {
  stopping_ = false;
  if (sync_) blocks_.drop_inputs();  // of a step that was interrupted
  std::map<std::string, std::vector<int>> readers;
  bool finished = true;
  bool is_stream = false;
  for (const Member* member : present) {
    const auto& positions = member->request->header.request().positions();
    finished &= !positions.empty() && positions[0].finished();
    if (positions.empty()) continue;
    is_stream |= !positions[0].stream().empty();
    if (!positions[0].source().empty()) readers[positions[0].source()].push_back(rank_of(*member));
  }
  if (readers.size() > 1) {
    refuse(all, fmt::format("trainers {} and {} train on different datasets, and so on only a "
                            "share of each. Give all the same one, with the same options: it deals "
                            "itself out. To give each its own, pass "
                            "dataset.batches()",
                            readers.begin()->second[0], readers.rbegin()->second[0]));
  } else if (is_stream) {
    // A stream may go idle, so a save must be able to fall due with no step.
    if (saves_ && ledger_.unsaved) {
      schedule_.note_steps(blocks_.step(), blocks_.step(), around_.bytes_to_save(),
                           around_.clock());
    }
  } else if (finished && !readers.empty()) {
    const auto& [source, ranks] = *readers.begin();
    const auto& lost = all.progress().lost();
    const std::vector<int> stand_ins(lost.begin(), sync_ ? lost.end() : lost.begin());
    all.mutable_progress()->set_dealt_again(ledger_.passes.end_round(source, ranks, stand_ins));
  }
}

void ServedPlan::release_barrier() {
  // The save that did without them has lost its only trainer.
  if (!roster_[kIdle].empty() && next_barrier()[0]->barrier()->call() != idle_in_) {
    count_on_the_idle();
    if (!roster_[kNeeded].empty()) return;
  }
  for (Member& member : members_) {
    member.async_steps = 0;
    file(member);
  }
  const std::vector<Member*> present = next_barrier();
  if (present[0]->barrier()->in_callback() && wake_for_event()) return;
  const wire::Barrier barrier = *present[0]->barrier();
  Message gathered;
  wire::Reply& all = gathered.as_reply();
  Names calls;
  bool conflict = false;
  for (const Member* member : present) {
    const std::vector<Value>& values = member->request->values;
    all.mutable_gathered()->add_ranks(rank_of(*member));
    all.mutable_gathered()->add_values(values.size());
    gathered.values.insert(gathered.values.end(), values.begin(), values.end());
    calls.push_back(
        fmt::format("trainer {} is in {}", rank_of(*member), member->barrier()->call()));
    conflict |= member->barrier()->call() != barrier.call();
  }
  if (conflict) refuse(all, "the trainers' joint calls conflict: " + join_some(calls, "; "));
  for (const Member& member : members_) {
    if (member.is_absent()) all.mutable_progress()->add_lost(rank_of(member));
  }
  all.mutable_progress()->set_changes(around_.changes->changes_size());
  if (barrier.ends_pass()) end_round(present, all);
  calls_made_ = std::max(calls_made_, barrier.number());
  // If the leader is missing, the others will start the call again.
  if (leader_ && std::ranges::count(present, &members_[*leader_]) > 0) {
    leader_.reset();
    is_call_open_ = false;
    schedule_.end_pause(around_.clock());
    if (!save_) end_save();
    count_on_the_idle();
  }
  if (barrier.saves()) schedule_.begin_save(around_.clock());
  if (barrier.to_first_only() && !conflict) {
    leader_ = rank_of(*present[0]);
    is_call_open_ = barrier.number() > 0;
    // They may have been idle under a leader that is lost.
    for (Member* member : present) {
      member->idle = false;
      file(*member);
    }
  }
  for (Member* member : present) {
    Message reply = reply_to(*member);
    reply.as_reply().MergeFrom(all);
    if (!conflict && (member == present[0] || !barrier.to_first_only())) {
      reply.values = gathered.values;
    }
    respond(*member, std::move(reply));
  }
}

}  // namespace cleave
