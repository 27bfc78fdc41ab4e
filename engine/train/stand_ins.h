#pragma once

#include <map>
#include <memory>
#include <vector>

#include "engine/train/data_cursor.h"

namespace cleave {

// One call of train's part in a job that loses trainers and takes others back.
//
// A plan has a fixed number of trainers. In sync mode, those that have no process are dealt to the
// others, which compute their batches with their programs. So a step has the same terms, in the
// same order, however many processes there are.
class StandIns {
 public:
  // Unless others could read this trainer's batches, it does nothing.
  StandIns(TrainerState& state, DataCursor& cursor, Names kept);
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;
  ~StandIns();

  // As in wire::Exchange.
  [[nodiscard]] uint64_t goal() const { return goal_; }

  // After the trainers have met. Admits the processes that wait to return, if the pass goes on.
  void note_meeting(const PlanClient::Gathered& gathered, bool goes_on);
  // Whether all trainers have met since the last change. If not, none of them may step.
  [[nodiscard]] bool are_dealt() const;
  // For this trainer and those that it stands in for, once the cursor's round has begun.
  ReplicaGroup& group();

 private:
  bool push_again(const wire::Pushed& pushed, int64_t step);

  TrainerState* state_;
  DataCursor* cursor_;
  Names kept_;
  uint64_t goal_ = 0;
  uint64_t dealt_at_ = 0;  // that many changes
  std::map<std::vector<int>, std::unique_ptr<ReplicaGroup>> groups_;
};

}  // namespace cleave
