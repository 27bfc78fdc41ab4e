#include "engine/train/way_back.h"

#include "engine/train/trainer_state.h"
#include "framework/base/hash.h"
#include "rpc/client/remote_state.h"

namespace cleave {

void WayBack::begin() {
  if (state_->client.is_waiting_to_return()) past_ = state_->client.try_to_return(0, 0).next();
}

uint64_t WayBack::goal_for(const std::string& identity) const {
  return hash_bytes(identity, calls_) | 1U;
}

std::optional<TrainResult> WayBack::enter_train(const BatchSource& batches) {
  PlanClient& client = state_->client;
  ++calls_;
  last_epoch_.reset();
  if (!client.is_waiting_to_return()) {
    if (state_->options.mode == Mode::kSync && state_->can_stand_in())
      remote::begin_train(client, calls_);
    return std::nullopt;
  }
  // At first with no goal, since to find the identity of files means to read them.
  for (uint64_t goal = 0;; state_->session().pause(kTick)) {
    state_->throw_if_preempted();
    const wire::Reply::Rejoined rejoined = client.try_to_return(calls_, goal);
    if (rejoined.has_next()) {
      const wire::TrainCall& after = rejoined.next();
      const wire::TrainCall before = std::exchange(past_, after).value_or(after);
      return TrainResult{after.step() - before.step(), after.samples() - before.samples(), 0,
                         rejoined.was_stopped()};
    }
    if (rejoined.has_own()) {
      if (rejoined.own().has_last_epoch()) last_epoch_ = rejoined.own().last_epoch();
      past_.reset();
      state_->replay.end();
      remote::begin_train(client, calls_);
      return std::nullopt;
    }
    if (goal == 0) goal = goal_for(batches.identity());
    state_->job->note_replaceable();
  }
}

}  // namespace cleave
