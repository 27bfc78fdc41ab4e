#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "framework/base/error.h"
#include "framework/checkpoints/shard_saver.h"
#include "rpc/cluster/call_log.h"
#include "rpc/cluster/coordinator.h"
#include "rpc/cluster/ledger.h"
#include "rpc/cluster/save_schedule.h"
#include "rpc/server/answers.h"
#include "rpc/server/block_runner.h"
#include "rpc/server/combiner.h"
#include "rpc/server/roster.h"

namespace cleave {

// A step or a command failed half-way, so that the pserver's values are no longer those of any
// step.
class StateLost : public Error {
 public:
  using Error::Error;
};

// One plan on one pserver: who takes part, what each waits in, and what can go on.
//
// In sync mode every decision waits until each member is in a step or a joint call. Each trainer
// sends those to all pservers in the same order, so all pservers decide alike whatever the timing.
class ServedPlan {
 public:
  // Threads call it at once, for different trainers.
  using Respond = std::function<void(int rank, Message reply)>;

  // All that it learns from outside, besides the calls.
  struct Surroundings {
    Respond respond;
    std::function<Seconds()> clock;
    std::function<std::string()> over_limit;  // it halts if that gives a reason after a step
    std::function<int64_t()> bytes_to_save;
    const wire::Changes* changes;
  };

  ServedPlan(Program program, std::string description, int processes, const OpRegistry& registry,
             const TableStorage& storage, Surroundings surroundings, ShardSaverOptions saving);

  [[nodiscard]] BlockRunner& blocks() { return blocks_; }
  [[nodiscard]] const BlockRunner& blocks() const { return blocks_; }
  [[nodiscard]] Ledger& ledger() { return ledger_; }
  [[nodiscard]] ShardSaver& saver() { return saver_; }
  [[nodiscard]] const std::string& fingerprint() const { return fingerprint_; }
  [[nodiscard]] const std::string& description() const { return description_; }
  [[nodiscard]] bool is_sync() const { return sync_; }
  [[nodiscard]] bool is_coordinator() const {
    return blocks_.place().pserver == Coordinator::kPserver;
  }
  [[nodiscard]] int trainers() const { return static_cast<int>(members_.size()); }
  // How many of its pushes have been applied.
  [[nodiscard]] int64_t steps_of(size_t rank) const { return members_.at(rank).steps; }
  [[nodiscard]] bool has_member(int rank) const {
    return members_[rank].state == State::kActive || is_returning(rank);
  }
  // It has joined in a lost one's place, but sync steps do not count on it yet.
  [[nodiscard]] bool is_returning(int rank) const {
    return members_[rank].state == State::kReturning;
  }
  [[nodiscard]] bool has_others_than(int rank) const {
    return roster_[kCounting].size() > roster_[kCounting].count(rank);
  }
  // Some trainer has left, and there has been no step since.
  [[nodiscard]] bool is_closing() const { return is_closing_; }
  // Whether any process could compute any trainer's batches.
  [[nodiscard]] bool has_stand_ins() const { return goal_ != 0; }
  [[nodiscard]] bool has_lost(int rank) const { return members_[rank].state == State::kLost; }
  // Every trainer has left. An async plan with lost ones keeps its values for their return.
  [[nodiscard]] bool is_over() const;
  // Whether one trainer acts for all in a joint call, and counts on the others to stand still.
  [[nodiscard]] bool has_leader() const;
  [[nodiscard]] bool has_members() const;
  [[nodiscard]] bool saves() const { return saves_; }
  // Whether the job's own folder lacks work that it should have.
  [[nodiscard]] bool owes_a_save() const { return is_coordinator() && saves_ && ledger_.unsaved; }

  // The number of the last joint call that was made to its end.
  [[nodiscard]] uint64_t calls_made() const { return calls_made_ - (is_call_open_ ? 1 : 0); }
  [[nodiscard]] std::vector<int> living() const;

  // Whether a save may go ahead, once time has passed, without the trainers that it waits for.
  [[nodiscard]] bool is_save_due() const { return schedule_.is_due(); }
  // The coordinator has one save under way at most, from its snapshots until its commit or the loss
  // of the trainer that leads it.
  void begin_save(int leader, Ledger::Save save);
  [[nodiscard]] std::optional<Ledger::Save> save_under_way(const std::string& name) const;
  void end_save();
  // After one that failed because a trainer was not idle after all.
  void try_to_save_again();

  void join(int rank, uint64_t incarnation, const wire::Join& join);
  // False, with nothing done, if it is the last trainer and has work to save.
  bool leave_if_saved(int rank, bool ends_well);
  // A trainer whose calls can wait in a queue leaves once they are answered.
  void leave(int rank);
  void lose(int rank);
  void admit(int rank);
  wire::Reply::Rejoined rejoin(int rank, const wire::Rejoin& rejoin);
  [[nodiscard]] CallLog& calls() { return calls_; }
  [[nodiscard]] wire::TrainCall describe_now() const;
  // Interrupts the requests that do not know of them all.
  void note_changes();
  // Ends the others' pass, if this trainer still waits for its end.
  void stop(int rank);
  // Takes an exchange, a barrier, a combine or a mend. Throws, having changed nothing, if it is
  // malformed.
  void post(int rank, Message request);
  // Runs and answers all that can go on now. Throws StateLost if a step fails.
  void advance();
  // Asks the trainers to take no more steps.
  void halt(const std::string& reason);

  void fill(wire::Progress& progress) const;
  [[nodiscard]] PlanFigures figures(uint64_t number) const;
  // Who owes what; empty if nobody waits. `condition` says how a trainer process is doing.
  [[nodiscard]] std::string describe_wait(const std::function<std::string(int)>& condition) const;
  [[nodiscard]] std::string describe_member(int rank) const;
  void transfer(Archive& archive);

 private:
  enum class State : uint8_t { kExpected, kActive, kLeft, kLost, kReturning };

  enum Group : uint8_t {
    kExpected,
    kCounting,
    kLeft,
    kNeeded,  // it counts, is not idle, and has no request here
    kIdle,
    kWaiting,  // in any request
    kExchanging,
    kUnapplied,  // its push
    kLastSave,
    kMending,
    kMovable,  // its queue can move on, or it can leave
    kCount,
  };
  // Trainers in order of their async steps.
  using Ranking = std::set<std::pair<int64_t, int>>;

  using Pushes = std::vector<std::pair<int, Message*>>;  // each with its trainer

  struct Member {
    State state = State::kExpected;
    std::optional<Message> request;
    std::optional<int64_t> applied_at;  // the request's pushes are in, and only its reply is held
    int64_t steps = 0;
    int64_t async_steps = 0;    // async steps since the last joint call
    std::deque<Message> queue;  // behind `request`
    size_t longest_queue = 0;
    bool leaves = false;
    std::optional<Message> tried;  // a push that awaits its verdict
    std::string overflow;          // why the request's pushes were not applied
    Seconds answered_at = 0;       // in a step or a joint call
    bool idle = false;             // the save under way does without it
    int64_t had_event_after = -1;  // so many applies, while it waited at the end of a pass
    uint64_t incarnation = 0;
    uint64_t goal = 0;  // while it returns
    // For the next sync step, and for the last. They outlive the process.
    Answers told;
    Answers told_before;
    wire::Applied last_push;  // in async mode, numbered among this process's

    [[nodiscard]] bool counts() const { return state <= State::kActive; }
    [[nodiscard]] bool is_absent() const { return state >= State::kLost; }
    [[nodiscard]] const wire::Exchange* exchange() const;
    [[nodiscard]] const wire::Barrier* barrier() const;
    void transfer(Archive& archive);
  };

  [[nodiscard]] int rank_of(const Member& member) const;
  // After any change to it.
  void file(const Member& member);
  [[nodiscard]] std::vector<Member*> members_in(Group group);
  [[nodiscard]] int64_t slowest_steps() const;
  [[nodiscard]] Message reply_to(const Member& member) const;
  void begin(Member& member, Message request);
  // False if no queue has moved.
  bool advance_queues();
  void decide();
  // Notes that its request has been answered.
  void release(Member& member);
  void respond(Member& member, Message reply);
  void run_pushes(const Pushes& pushes, bool trial);
  // After those of a step have run. `step` is the job's count before.
  void count_step(const Pushes& pushes, int64_t step);
  // False if the members have been asked for a verdict instead.
  bool apply(std::span<Member* const> members);
  // Each hears of a progress event if it asks for one, or if `report` says so.
  void answer_exchanges(std::span<Member* const> members, bool report);
  void advance_async();
  void step_together();
  // False if no trainer is about to fail the job.
  bool hand_over_to_last_save();
  // False unless a periodic save awaits only trainers that have been idle for a while.
  bool do_without_the_idle();
  void count_on_the_idle();
  // Those of the most urgent call.
  [[nodiscard]] std::vector<Member*> next_barrier();
  // False if nobody had to be.
  bool wake_for_event();
  void end_round(std::span<Member* const> present, wire::Reply& all);
  void release_barrier();

  void list_returning(wire::Progress& progress) const;
  bool interrupt_if_stale(Member& member);
  void note_push(int rank, const wire::Request& request, int64_t step);
  void stand_in(int rank, Message request);
  void apply_late(const Pushes& pushes);
  // If all its pushes are here.
  void finish_step(const wire::Applied& step);
  void answer_menders();

  BlockRunner blocks_;
  std::string fingerprint_;
  std::string description_;
  bool sync_;
  int replicas_;
  std::optional<int64_t> max_lead_;
  Surroundings around_;
  std::vector<Member> members_;
  Roster<Group> roster_;
  // With max_lead: those that can still step, those whose reply is held, and each one's entry
  // there.
  Ranking racing_;
  Ranking held_;
  std::vector<int64_t> ranked_at_;
  int64_t applies_ = 0;
  Combiner combiner_;
  Ledger ledger_;
  std::optional<int> leader_;
  SaveSchedule schedule_;
  ShardSaver saver_;
  std::optional<std::pair<int, Ledger::Save>> save_;  // with its leader
  Seconds idle_after_ = 1;
  std::string idle_in_;  // that call
  uint64_t calls_made_ = 0;
  bool frozen_ = false;  // for a last save
  bool roll_call_ = false;
  bool saves_ = false;
  bool stopping_ = false;
  std::string halt_;
  bool is_closing_ = false;
  bool is_call_open_ = false;  // the last one with a number has yet to conclude

  uint64_t goal_ = 0;          // of the latest push
  bool goals_differ_ = false;  // so the trainers do not make the same calls
  CallLog calls_;
  std::vector<int> returning_;
  wire::Applied last_step_;
  std::map<int, Message> unapplied_;  // pushes that were interrupted, by trainer
  std::map<uint64_t, wire::Applied> last_of_lost_;
};

}  // namespace cleave
