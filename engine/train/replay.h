#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "rpc/client/plan_client.h"

namespace cleave {

// A restarted job runs its script from the start. Until its first step, this tells which of the
// script's calls the checkpoint has passed, and which would thus undo or repeat work.
class Replay {
 public:
  // Only a job that saves by itself keeps a list of its calls.
  Replay(PlanClient& client, bool records)
      : client_(&client), records_(records), replaying_(client.is_returning()) {}

  [[nodiscard]] bool is_replaying() const { return replaying_; }
  [[nodiscard]] bool has_called_train() const { return has_called_train_; }

  void note_resume() { replaying_ = client_->progress().step() > 0; }
  // Calls from a callback, or from a loop of steps, are never met again before a first step.
  void enter_train() { has_called_train_ = in_train_ = true; }
  void leave_train() { in_train_ = false; }
  [[nodiscard]] bool is_in_train() const { return in_train_; }
  void note_step(bool by_hand);
  // A script that asks for the epoch, as to loop from there on, leaves out passes by itself.
  void note_epoch_asked() { counts_epochs_ = false; }

  // For the leader of a joint call. Runs `make`, unless the job made the call before
  // its restart. `detail` is what tells it from others of the same words.
  void once(const std::string& call, uint64_t detail, const std::function<void()>& make);
  // How many of the `epochs` that a call of train asks for are still to do, if its data has had
  // `done` passes in this run of the script.
  int64_t passes_left(const std::string& source, int64_t epochs, int64_t done);
  // For a trainer that returns to a running job, which knows that better.
  void end() { replaying_ = false; }

 private:
  PlanClient* client_;
  bool records_;
  bool replaying_;
  bool counts_epochs_ = true;
  bool has_called_train_ = false;
  bool in_train_ = false;
  std::map<std::string, int64_t> asked_;  // passes so far, by source
};

}  // namespace cleave
