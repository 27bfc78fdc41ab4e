#pragma once

#include <deque>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "framework/tables/memory_watch.h"
#include "rpc/cluster/coordinator.h"
#include "rpc/cluster/membership.h"
#include "rpc/server/commands.h"
#include "rpc/server/figures.h"
#include "rpc/server/options.h"
#include "rpc/server/served_plan.h"
#include "rpc/server/served_tables.h"
#include "rpc/server/tape.h"

namespace cleave {

// Throws if no job with so many copies can have that many pservers.
void check_pserver_count(const wire::Resize& wanted, uint32_t copies);

// One pserver, as a state machine: it admits one job's trainers, serves the plans that they
// bring, and ends when they have left or the job has failed. No message makes it throw.
//
// Work with files runs in the background, one piece at a time. The plans that it concerns are busy
// meanwhile: their messages wait, and nothing looks at their values or ledgers. Only writing and
// committing a snapshot leaves them free.
class Pserver {
 public:
  Pserver(Network& network, PserverOptions options, const OpRegistry& registry);

  void handle(LinkEvent event);
  // Does what is due by now.
  void tick();
  // Fails the job, after some grace for a last checkpoint if the trainers take one.
  void stop(const std::string& reason);

  [[nodiscard]] bool ended() const;
  [[nodiscard]] std::string name() const { return options_.name(knows_place_); }
  [[nodiscard]] PserverFigures figures();
  // The job's first error, or empty.
  [[nodiscard]] const std::string& failure() const { return failure_; }
  [[nodiscard]] std::string describe_status() const;
  // Says what the next call would do with that number of trainer processes, or throws.
  [[nodiscard]] std::string check_trainer_count(uint32_t wanted) const;
  void keep_trainers(int wanted);
  // The same for a stop after which the launcher starts the job with other pservers.
  [[nodiscard]] std::string check_restart(const wire::Resize& wanted,
                                          const std::string& obstacle) const;
  // No trainer has come.
  [[nodiscard]] bool is_unused() const { return members_.size() == 0 && !ended_; }

  // The rest is for a pserver with copies, of which only the primary works with files.
  [[nodiscard]] Tape& tape() { return tape_; }
  void take_over();
  void step_down();
  // Work that is held back stays under way, but does not start.
  void hold_work(bool holds);
  [[nodiscard]] bool has_work() const { return work_.has_value(); }
  [[nodiscard]] bool has_work_for_all_copies() const { return work_ && work_->changes_values; }
  [[nodiscard]] uint64_t work_done_for_all_copies() const { return work_done_for_all_copies_; }
  [[nodiscard]] bool has_outcome() const;
  [[nodiscard]] bool is_at_work() const { return outcome_.valid() && !has_outcome(); }
  // These three need it to have no work. The snapshot of a leader that is lost is never written.
  [[nodiscard]] bool needs_snapshot() const;
  void drop_snapshots();
  void transfer(Archive& archive);
  [[nodiscard]] std::vector<Table*> tables();
  [[nodiscard]] int64_t table_bytes() const { return table_bytes_; }

 private:
  // The job cannot go on, and the pserver is not to blame.
  class JobMismatch : public Error {
   public:
    using Error::Error;
  };

  // A request that cannot be answered yet.
  struct Held {
    void transfer(Archive& archive) { archive(event.link, event.message, event.reason, since); }

    LinkEvent event;
    Seconds since = 0;
  };

  // A trainer that has asked to be drained.
  struct Leaver {
    void transfer(Archive& archive) { archive(reason, since, request); }

    std::string reason;
    Seconds since = 0;
    uint64_t request = 0;
  };

  struct FileWork {
    std::string name;
    std::vector<uint64_t> plans;
    std::function<void()> run;
    std::function<void(std::future<void>& outcome)> finish;
    bool stops_plans = true;
    bool changes_values = false;  // so that every copy must run it
  };

  static constexpr Seconds kGrace = 3;

  void accept(LinkEvent event);
  [[nodiscard]] bool must_wait(const Held& held) const;
  void release_held();
  void take(LinkEvent event);
  // Does that for the peer on the link, and then all that can go on. An error ends the job.
  void guarded(Link link, absl::FunctionRef<void()> action);

  [[nodiscard]] bool is_in_work(uint64_t plan) const;
  [[nodiscard]] bool is_busy(uint64_t plan) const;
  [[nodiscard]] bool must_defer(const LinkEvent& event) const;
  void defer(LinkEvent event);
  void begin_work(FileWork work);
  void collect_work();
  void command(int rank, Message request);
  void change_served_tables(int rank, Message request);
  void fetch_rows(uint64_t plan, BlockRunner::Wanted wanted, std::function<void()> then);
  void expect(int rank, const Message& message);
  // Gives the plan a request, once the rows that it needs are in memory.
  void post(int rank, Message request);

  // The plan will be advanced.
  [[nodiscard]] ServedPlan& plan_of(int rank, uint64_t number);
  [[nodiscard]] bool goes_on_without(int rank) const;
  [[nodiscard]] std::string describe_wait() const;
  void count_table_bytes(uint64_t plan);
  [[nodiscard]] std::string check_memory();
  // Why the process's tables cannot grow by so many bytes, or nothing.
  [[nodiscard]] std::string find_shortage(int64_t more);
  // Whether the job can do without this trainer, and has another.
  [[nodiscard]] bool can_lose(int rank) const;
  [[nodiscard]] bool has_stand_ins() const;

  void dispatch(Link link, Message message);
  void serve(Link link, Message request);
  // `fill` and this next one return false if the reply is left to someone else.
  void answer_or_refuse(Link link, uint64_t id, absl::FunctionRef<bool(Message& reply)> fill);
  bool serve_trainer(int rank, Message& request, Message& reply);
  void admit(Link link, const wire::Hello& hello);
  void join(int rank, const Message& request, Message& reply);
  void add_plan(uint64_t number, Program program, std::string description);
  void on_failure(int rank, const std::string& cause);
  void on_lost(Link link, const std::string& reason);
  void lose(int rank, const std::string& reason, bool is_planned = false);
  void take_changes(const wire::Changes& changes);
  void give_up_the_silent();
  void decide_on_drains();
  void send_away(int rank);
  std::string resize(const wire::Resize& wanted);
  void stop_with(const std::string& failure);
  void for_each_plan(absl::FunctionRef<void(ServedPlan& plan)> change);
  [[nodiscard]] bool owes_a_save() const;
  void advance();
  void give_up_folders();
  void end(const std::string& failure);
  // For a failure that is another process's.
  void follow(const std::string& failure);

  Network* network_;
  PserverOptions options_;
  const OpRegistry* registry_;
  Spill* spill_ = options_.spill.get();
  Tape tape_;
  bool spills_ = spill_ != nullptr;  // the primary does
  MemoryWatch memory_{spill_ == nullptr ? options_.memory_limit : std::nullopt};
  bool knows_place_;
  Membership members_;
  wire::Changes changes_;
  std::map<int, Leaver> leavers_;
  Coordinator coordinator_;
  std::map<uint64_t, std::unique_ptr<ServedPlan>> plans_;
  ServedTables served_tables_;
  std::set<uint64_t> changed_;  // the plans that may be able to go on
  std::map<uint64_t, int64_t> table_bytes_of_;
  int64_t table_bytes_ = 0;
  std::map<uint64_t, PlanFigures> last_figures_;
  std::vector<Held> held_;
  std::optional<FileWork> work_;
  std::future<void> outcome_;  // once the work has started
  uint64_t work_done_for_all_copies_ = 0;
  bool holds_work_ = false;
  Link snapshot_for_ = 0;           // the leader of the latest save
  std::deque<LinkEvent> deferred_;  // until the work is done
  std::map<Link, int> deferred_by_link_;
  Seconds looked_at_ = 0;
  Seconds cut_off_at_ = 0;
  Seconds progress_at_;
  Seconds reported_at_;
  std::optional<Seconds> stop_at_;
  std::string stop_reason_;
  bool stop_is_failure_ = false;  // even if all trainers then leave as they should
  bool ended_ = false;
  int latecomers_ = 0;
  std::string failure_;
};

}  // namespace cleave
