#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rpc/ops/outbox.h"
#include "rpc/protocol/session.h"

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
  uint32_t line = 0;      // requests that `post` can add behind the one under way
};

struct ExchangeOptions {
  bool inference = false;
  int64_t samples = 0;
  bool stop = false;
  bool report = false;
  bool huge = false;  // some gradient is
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

// What the replies to one push say would have overflowed, or nothing. If only some say so, the
// others have applied their parts, and this fails the job.
std::string find_overflow(Session& session, std::span<const Message> replies);

// One trainer process's side of one plan. Not thread-safe.
class PlanClient {
 public:
  // The values of each trainer that took part, by rank.
  using Gathered = std::map<int, std::vector<Value>>;

  // If the job has another plan in this place, names the difference and fails the job.
  PlanClient(Session& session, const JoinOptions& options);

  [[nodiscard]] Session& session() const { return *session_; }
  [[nodiscard]] uint64_t plan_number() const { return plan_; }
  // Whether it takes the place of a trainer that the plan had lost.
  [[nodiscard]] bool is_returning() const { return returning_; }
  // A returning trainer runs its script from the start. Its ordinary joint calls do nothing, and
  // gather nobody, until it has come to one that the job has yet to make.
  [[nodiscard]] bool repeats_a_call() const { return calls_ < calls_made_before_; }
  // Its next joint call is such a one.
  void catch_up() { calls_ = std::max(calls_, calls_made_before_); }
  // As of pserver 0's last reply, with any pserver's reason to halt.
  [[nodiscard]] const wire::Progress& progress() const { return progress_; }
  // As of its reply to this trainer's last step.
  [[nodiscard]] const wire::Progress& last_step() const { return last_step_; }
  [[nodiscard]] int64_t exchanges() const { return exchanges_; }
  // Sent with the next request to pserver 0.
  void set_position(wire::Position position) { position_ = std::move(position); }
  // Runs several times a second in any wait. It is told about how long a step has been waited for.
  void while_waiting(std::function<void(Seconds)> task) { while_waiting_ = std::move(task); }

  // Empties the outboxes into one request for each pserver that they name.
  void begin_exchange(std::span<Outbox* const> outboxes, const ExchangeOptions& options);
  // Fills in the answers. Does nothing if no exchange is under way.
  void finish_exchange();

  // `meanwhile` runs several times a second while it waits. At the end of a pass, a result of
  // nobody means that the others are in their callbacks: run this trainer's, and meet again.
  Gathered meet(const std::string& call, Urgency urgency, std::vector<Value> values = {},
                const std::function<void()>& meanwhile = {});
  // From a meeting at the end of a pass: the others' next step is their last.
  void stop_others();
  // The same at any time, but all trainers then hear of this as the progress's `halt`.
  void halt(const std::string& reason);
  // The trainer of the lowest rank runs `lead` while all others stand still. All get its result,
  // or its error. If an async job loses that trainer, the next one runs `lead` again.
  std::string jointly(const std::string& call, Urgency urgency, const std::vector<Value>& values,
                      const std::function<std::string(const Gathered&)>& lead,
                      bool needs_no_idle = false);
  // For a trainer that is about to fail the job. Returns once it can save on its own. If another
  // trainer came first, this throws when that one has saved and failed the job.
  void hold_job(const std::string& cause);

  // For those who wait for the reply themselves. Thread-safe if no position is ever set.
  Session::Ticket post(int pserver, Message request);
  // Sends each request to its pserver. Once all have answered, throws the first error, if any.
  std::vector<Message> ask(std::vector<std::pair<int, Message>> requests, const std::string& call,
                           const std::function<void()>& meanwhile = {});
  void leave();
  // False, with nothing done, if it is the last trainer and has work to save.
  bool leave_if_saved(bool ends_well);

 private:
  // One request of an exchange, and where each value of its reply goes.
  struct Part {
    struct Answer {
      const Var* var;
      bool frozen;
      std::vector<Value*> places;
    };

    Message request;
    std::vector<Answer> answers;
  };

  void join(const JoinOptions& options);
  Gathered gather(const wire::Meet& meet, std::vector<Value> values,
                  const std::function<void()>& meanwhile = {});
  // Nothing if the call is a repeat.
  std::optional<wire::Meet> describe_call(const std::string& call, Urgency urgency);
  // Of the exchange under way.
  std::vector<Message> await_replies(std::span<const Session::Ticket> tickets);
  // Returns the first error.
  std::string note(std::span<const Session::Ticket> tickets, std::span<const Message> replies);
  void add_pushes(const Outbox& outbox);
  void add_recvs(const Outbox& outbox);
  void add_prefetches(const Outbox& outbox);
  void deliver(const Part& part, const Message& reply);

  Session* session_;
  uint64_t plan_;
  bool sync_;
  bool bfloat16_;
  bool returning_ = false;
  wire::Progress progress_;
  wire::Progress last_step_;
  std::optional<wire::Position> position_;
  std::function<void(Seconds)> while_waiting_ = [](Seconds) {};
  uint64_t calls_ = 0;
  uint64_t calls_made_before_ = 0;  // its return
  bool huge_ = false;               // some pserver holds huge numbers
  std::map<std::string, Value> frozen_;
  std::map<int, Part> parts_;
  std::vector<Session::Ticket> under_way_;
  std::string phase_;
  int64_t exchanges_ = 0;
};

}  // namespace cleave
