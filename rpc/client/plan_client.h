#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rpc/client/exchange.h"

namespace cleave {

struct JoinOptions {
  Attrs plan_attrs;
  // Null if the pservers must have their programs already.
  std::function<Program(int pserver)> pserver_program;
  std::function<std::string()> source_text;
  bool roll_call = false;
  bool saves = false;
  int64_t save_steps = 0;  // these two as in wire::Join
  Seconds save_seconds = 0;
  bool bfloat16 = false;  // for the values and gradients of steps
  uint32_t queue = 0;     // requests that `post` can add behind the one under way
};

// When the trainers wait in different joint calls, the most urgent goes first, and the others sit
// it out. Different calls of one urgency conflict.
enum class Urgency : uint8_t {
  kOrdinary,
  kEndOfPass,
  kEvaluation,
  kInsidePass,  // made from a callback of train
  kPeriodicSave,
  kConclusion,  // the second half of a call
};

// A step was interrupted, since the job has lost a trainer or taken one back. The client has
// regrouped, and the trainers must now meet and deal the work anew.
class Regrouped : public std::exception {
 public:
  explicit Regrouped(bool was_applied) : was_applied(was_applied) {}
  [[nodiscard]] const char* what() const noexcept override { return "a step was interrupted"; }

  bool was_applied;  // on every pserver by now; otherwise on none
};

// One trainer process's side of one plan. Not thread-safe.
class PlanClient {
 public:
  // The values of each trainer that took part, by rank.
  using Gathered = std::map<int, std::vector<Value>>;
  using Requests = std::vector<std::pair<int, Message>>;  // each with its pserver

  // If the job has another plan in this place, names the difference and fails the job.
  PlanClient(Session& session, const JoinOptions& options);

  [[nodiscard]] Session& session() const { return *session_; }
  [[nodiscard]] uint64_t plan_number() const { return plan_; }
  // Whether it takes the place of a trainer that the plan had lost.
  [[nodiscard]] bool is_returning() const { return returning_; }
  // A returning trainer runs its script from the start. Its ordinary joint calls do nothing, and
  // gather nobody, until it has come to one that the job has yet to make.
  [[nodiscard]] bool repeats_a_call() const { return calls_ < calls_made_before_; }
  // In sync mode, none of its joint calls involves the others until the job has taken it back.
  [[nodiscard]] bool is_waiting_to_return() const { return is_waiting_to_return_; }
  // Asks once, as in wire::Rejoin.
  wire::Reply::Rejoined try_to_return(uint64_t call, uint64_t goal);
  // By each of the others, after they have met.
  void admit(wire::Change change);
  // From here on, none of its joint calls is a repeat.
  void catch_up() { calls_ = std::max(calls_, calls_made_before_); }
  // As of the coordinator's last reply, with any pserver's reason to halt.
  [[nodiscard]] const wire::Progress& progress() const { return progress_; }
  // As of its reply to this trainer's last step.
  [[nodiscard]] const wire::Progress& last_step() const { return last_step_; }
  // And as of its reply to the last barrier.
  [[nodiscard]] const wire::Progress& last_meeting() const { return last_meeting_; }
  [[nodiscard]] bool rounds_on_wire() const { return bfloat16_; }
  [[nodiscard]] int64_t exchanges() const { return exchanges_; }
  // Sent with the next request to the coordinator.
  void set_positions(std::vector<wire::Position> positions) { positions_ = std::move(positions); }

  // As in wire::Exchange, for all from now on.
  void set_goal(uint64_t goal) { goal_ = goal; }
  // As the pservers see it, who go by the latest push.
  [[nodiscard]] bool has_stand_ins() const { return goal_ != 0 || pushed_goal_ != 0; }
  // Computes and sends a lost trainer's push again, with the random numbers of that step. False if
  // its batches are not at hand.
  using PushAgain = std::function<bool(const wire::Pushed& pushed, int64_t step)>;
  void on_lost_push(PushAgain push_again) { push_again_ = std::move(push_again); }
  // The changes that it has regrouped for. Afterwards, all pservers have applied the same steps.
  [[nodiscard]] uint64_t changes() const { return changes_; }
  void regroup();
  void regroup_if_due();

  // Runs several times a second in any wait. It is told about how long a step has been waited for.
  void while_waiting(std::function<void(Seconds)> task) { while_waiting_ = std::move(task); }

  // Empties the outboxes into one request for each pserver that they name.
  void begin_exchange(std::span<Outbox> outboxes, ExchangeOptions options);
  // As in Network, for the next step's push.
  void send_ahead(int pserver, std::vector<Value> values);
  // Whether some pserver keeps rows on disk. `expect` tells each which of them the outboxes will
  // soon ask for, and empties those.
  [[nodiscard]] bool spills() const { return spills_; }
  void expect(std::span<Outbox> outboxes);
  // Fills in the answers. Does nothing if no exchange is under way. Can throw Regrouped.
  void finish_exchange();

  // `meanwhile` runs several times a second while it waits. At the end of a pass, a result of
  // nobody means that the others are in their callbacks: run this trainer's, and come back.
  Gathered barrier(const std::string& call, Urgency urgency, std::vector<Value> values = {},
                   const std::function<void()>& meanwhile = {});
  // From the barrier at the end of a pass: the others' next step is their last.
  void stop_others();
  // The same at any time, but all trainers then hear of this as the progress's `halt`.
  void halt(const std::string& reason);
  // The same, unless the job can go on without this trainer. Its calls then throw.
  void drain(const std::string& reason);
  // Returns if the job halts instead.
  void await_drain(const std::string& reason);
  // The trainer of the lowest rank runs `task` while all others stand still. All get its result,
  // or its error. If an async job loses that trainer, the next one runs `task` again.
  std::string jointly(const std::string& call, Urgency urgency, const std::vector<Value>& values,
                      const std::function<std::string(const Gathered&)>& task,
                      bool needs_no_idle = false);
  // For a trainer that is about to fail the job. Returns once it can save on its own. If another
  // trainer came first, this throws when that one has saved and failed the job.
  void hold_job(const std::string& cause);

  // For those who wait for the reply themselves. Thread-safe if no position is ever set.
  Session::Ticket post(int pserver, Message request);
  Exchange send(std::span<Outbox> outboxes, const ExchangeOptions& options);
  // As in Session. It leaves `progress` alone, since the replies may be old.
  std::vector<Message> wait(std::span<const Session::Ticket> tickets, const std::string& call,
                            const std::function<void()>& meanwhile = {});
  // Sends each request to its pserver. Once all have answered, throws the first error, if any.
  std::vector<Message> ask(Requests requests, const std::string& call,
                           const std::function<void()>& meanwhile = {});
  Message ask_coordinator(Message request, const std::string& call);
  // A copy of the request for each pserver.
  [[nodiscard]] Requests to_all(const Message& request) const;
  void leave();
  // False, with nothing done, if it is the last trainer and has work to save.
  bool leave_if_saved(bool ends_well);

 private:
  void join(const JoinOptions& options);
  Gathered gather(const wire::Barrier& barrier, std::vector<Value> values,
                  const std::function<void()>& meanwhile = {});
  // Nothing if the call is a repeat.
  std::optional<wire::Barrier> describe_call(const std::string& call, Urgency urgency);
  void note(const Replies& replies);
  // As `ask`, but some replies may be interruptions.
  Replies collect(Requests requests, const std::string& call,
                  const std::function<void()>& meanwhile = {});
  // The coordinator's reply, once it has given one that is no interruption.
  Message meet(const Requests& requests, const std::string& call,
               const std::function<void()>& meanwhile = {});
  [[noreturn]] void end_interrupted(const Replies& replies, bool is_step);
  // False if it is interrupted.
  bool mend();
  void stand_in(const wire::Applied& step, const wire::Pushed& pushed);
  // Sends it to every pserver, and ignores the replies.
  void tell_all(const std::function<void(wire::Request&)>& fill);

  Session* session_;
  uint64_t plan_;
  bool sync_;
  bool bfloat16_;
  bool returning_ = false;
  wire::Progress progress_;
  wire::Progress last_step_;
  wire::Progress last_meeting_;
  std::vector<wire::Position> positions_;
  uint64_t goal_ = 0;
  uint64_t pushed_goal_ = 0;
  uint64_t changes_ = 0;
  bool is_waiting_to_return_ = false;
  PushAgain push_again_;
  std::optional<wire::StandIn> stand_in_;
  std::function<void(Seconds)> while_waiting_ = [](Seconds) {};
  uint64_t calls_ = 0;
  uint64_t calls_made_before_ = 0;  // its return
  bool huge_ = false;               // some pserver holds huge numbers
  bool spills_ = false;
  std::string own_halt_;
  Feed frozen_;
  std::optional<Exchange> under_way_;
  int64_t exchanges_ = 0;
};

}  // namespace cleave
