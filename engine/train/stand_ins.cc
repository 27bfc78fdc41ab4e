#include "engine/train/stand_ins.h"

#include <algorithm>

namespace cleave {

StandIns::StandIns(TrainerState& state, DataCursor& cursor, Names kept)
    : state_(&state), cursor_(&cursor), kept_(std::move(kept)) {
  if (!cursor.has_stand_ins()) return;
  goal_ = state.way_back.goal_for(cursor.position().source());
  state.client.set_goal(goal_);
  state.client.on_lost_push(std::bind_front(&StandIns::push_again, this));
  state.job->note_replaceable();
}

StandIns::~StandIns() {
  state_->client.on_lost_push(nullptr);
  state_->client.set_goal(0);
}

bool StandIns::are_dealt() const {
  return goal_ == 0 || state_->options.mode == Mode::kAsync ||
         dealt_at_ == state_->client.changes();
}

void StandIns::note_meeting(const PlanClient::Gathered& gathered, bool goes_on) {
  if (goal_ == 0 || state_->options.mode == Mode::kAsync) return;
  PlanClient& client = state_->client;
  const wire::Progress met = client.last_meeting();
  dealt_at_ = met.changes();
  const auto place = std::distance(gathered.begin(), gathered.find(state_->session().rank()));
  std::vector<int> ranks;
  for (auto at = place; at < met.lost_size(); at += std::ssize(gathered))
    ranks.push_back(static_cast<int>(met.lost(static_cast<int>(at))));
  cursor_->stand_in_for(std::move(ranks));
  for (const wire::Change& returning : met.returning()) {
    if (goes_on && returning.goal() == goal_) client.admit(returning);
  }
  if (client.changes() != state_->session().count_changes() && goes_on) client.regroup();
}

ReplicaGroup& StandIns::group() {
  std::vector<int> ranks;
  for (const wire::Position& position : cursor_->positions())
    ranks.push_back(static_cast<int>(position.trainer()));
  if (ranks.size() == 1) return state_->group_for_pass(kept_, true);
  std::unique_ptr<ReplicaGroup>& group = groups_[ranks];
  if (!group) group = state_->make_group(kept_, true, state_->options.replicas, ranks);
  return *group;
}

bool StandIns::push_again(const wire::Pushed& pushed, int64_t step) {
  std::vector<int> ranks;
  std::vector<BatchPart> parts;
  for (const wire::Position& after : pushed.positions()) {
    if (after.source() != cursor_->position().source()) return false;
    ranks.push_back(static_cast<int>(after.trainer()));
    if (!parts.emplace_back(cursor_->read_again(after)).feed) return false;
  }
  const auto group = state_->make_group({}, true, state_->options.replicas, ranks);
  ReplicaGroup::Batch& batch = group->batch();
  batch.step = step;
  group->prepare(batch, std::move(parts));
  group->begin_pull(batch, {});
  group->await_replies();
  group->compute(batch);
  group->flush(batch, {.samples = pushed.samples(),
                       .positions = {pushed.positions().begin(), pushed.positions().end()}});
  group->await_replies();
  return true;
}

}  // namespace cleave
