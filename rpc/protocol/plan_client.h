#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "framework/storage/checkpoint.h"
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
  bool bfloat16 = false;  // for the values and gradients of steps
  uint32_t line = 0;      // requests that `post` can add behind the one under way
};

struct ExchangeOptions {
  bool inference = false;
  int64_t samples = 0;
  bool stop = false;
  bool report = false;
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

// One trainer process's side of one plan. Not thread-safe.
class PlanClient {
 public:
  // The values of each trainer that took part, by rank.
  using Gathered = std::map<int, std::vector<Value>>;

  // If the job has another plan in this place, names the difference and fails the job.
  PlanClient(Session& session, const JoinOptions& options);

  [[nodiscard]] Session& session() const { return *session_; }
  [[nodiscard]] uint64_t plan_number() const { return plan_; }
  [[nodiscard]] bool is_returning() const { return returning_; }
  // As of pserver 0's last reply, with any pserver's reason to halt.
  [[nodiscard]] const wire::Progress& progress() const { return progress_; }
  // As of its reply to this trainer's last step.
  [[nodiscard]] const wire::Progress& last_step() const { return last_step_; }
  [[nodiscard]] int64_t exchanges() const { return exchanges_; }
  // Sent with the next request to pserver 0.
  void set_position(DataPosition position) { position_ = std::move(position); }

  // Empties the outboxes into one request for each pserver that they name.
  void begin_exchange(std::span<Outbox* const> outboxes, const ExchangeOptions& options);
  // Fills in the answers. Does nothing if no exchange is under way.
  void finish_exchange();

  // `meanwhile` runs several times a second while it waits.
  Gathered meet(const std::string& call, Urgency urgency, std::vector<Value> values = {},
                bool to_first_only = false, const std::function<void()>& meanwhile = {});
  // From a meeting at the end of a pass: the others' next step is their last.
  void stop_others();
  // The trainer of the lowest rank runs `lead` while all others stand still. All get its result,
  // or its error. If an async job loses that trainer, the next one runs `lead` again.
  std::string jointly(const std::string& call, Urgency urgency, const std::vector<Value>& values,
                      const std::function<std::string(const Gathered&)>& lead);

  // For those who wait for the reply themselves. Thread-safe if no position is ever set.
  Session::Ticket post(int pserver, Message request);
  // Sends each request to its pserver. Once all have answered, throws the first error, if any.
  std::vector<Message> ask(std::vector<std::pair<int, Message>> requests, const std::string& call,
                           const std::function<void()>& meanwhile = {});
  void leave();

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
  std::optional<DataPosition> position_;
  std::map<std::string, Value> frozen_;
  std::map<int, Part> parts_;
  std::vector<Session::Ticket> under_way_;
  std::string phase_;
  int64_t exchanges_ = 0;
};

}  // namespace cleave
