#pragma once

#include <optional>

#include "engine/trainer.h"
#include "rpc/wire/wire.pb.h"

namespace cleave {

struct TrainerState;

// Leads a process that replaces a sync trainer through its script, to the call of train that the
// others are in. Until then it trains nothing, and sees the job as they did at each point.
class WayBack {
 public:
  explicit WayBack(TrainerState& state) : state_(&state) {}

  void begin();
  // For every trainer. Gives the result of a call that the job has finished without this one.
  std::optional<TrainResult> enter_train(const BatchSource& batches);

  // While it is on its way: the job as it was before the script's next call of train.
  [[nodiscard]] const std::optional<wire::TrainCall>& past() const { return past_; }
  // Of the call that is under way, as in wire::Exchange.
  [[nodiscard]] uint64_t goal_for(const std::string& identity) const;
  // Where that call ends, if it began without this process.
  [[nodiscard]] std::optional<int64_t> last_epoch() const { return last_epoch_; }

 private:
  TrainerState* state_;
  uint64_t calls_ = 0;
  std::optional<wire::TrainCall> past_;
  std::optional<int64_t> last_epoch_;
};

}  // namespace cleave
