#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "engine/kvstore/collectives.h"
#include "engine/kvstore/handle.h"
#include "rpc/protocol/plan_client.h"
#include "transpiler/key_plan.h"

namespace cleave {

// One worker's side of one key. Its calls are sent at once, and wait in line on the pservers.
// Thread-safe, but for `client` and `write`.
class Key {
 public:
  // Joins the plan. Each wait first flushes `collectives`, for which another worker may be waiting.
  Key(KeyPlan plan, std::shared_ptr<Job> job, std::shared_ptr<Collectives> collectives);

  [[nodiscard]] const KeyPlan& plan() const { return plan_; }
  [[nodiscard]] PlanClient& client() { return client_; }
  [[nodiscard]] const std::string& name() const { return plan_.var().name; }

  Handle push(const Tensor& value);
  Handle push_rows(const ArrayView& rows, std::span<const int64_t> ids);
  Handle sit_out();
  Handle pull();
  Handle pull_rows(std::span<const int64_t> ids, bool inference);
  // Sits out the other workers' sync pushes until all of them have called this.
  void await_others();
  // Waits for the calls that are under way.
  void settle();
  // For the leader of a joint call.
  void write(const Tensor& value);
  void leave();

 private:
  class Call;

  [[nodiscard]] std::vector<Message> push_requests(VarKind kind) const;
  // One request for each slice.
  void send(const std::shared_ptr<Call>& call, std::vector<Message> requests);
  Handle send_push(std::vector<Message> requests, float largest);
  [[nodiscard]] std::shared_ptr<Call> new_call(const char* verb) const;

  KeyPlan plan_;
  std::shared_ptr<Job> job_;
  std::shared_ptr<Collectives> collectives_;
  PlanClient client_;
  std::timed_mutex mutex_;
  std::deque<std::shared_ptr<Call>> under_way_;  // the oldest first
  std::string halt_;
  bool left_ = false;
};

// Throws NotFinite, naming the key, unless every float is finite. Gives the largest magnitude.
float check_finite(const std::string& key, const Tensor& value);

}  // namespace cleave
