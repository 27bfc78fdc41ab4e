#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "engine/kvstore/collectives.h"
#include "engine/kvstore/handle.h"
#include "rpc/client/plan_client.h"
#include "transpiler/key_plan.h"

namespace cleave {

// One worker's side of one key. Its calls are sent at once, and wait in a queue on the pservers.
// Thread-safe, but for `client`.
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
  void leave();

 private:
  class Call;

  // Makes room in the queue. The caller sends its call, and adds it, before it lets go of the lock.
  std::unique_lock<std::timed_mutex> await_turn(bool pushes);
  void exchange(const std::shared_ptr<Call>& call, Outbox& outbox, const ExchangeOptions& options);
  // One gradient for each slice, or none to sit the step out.
  Handle send_push(std::vector<Value> gradients, float largest);

  KeyPlan plan_;
  std::shared_ptr<Job> job_;
  std::shared_ptr<Collectives> collectives_;
  PlanClient client_;
  std::vector<Var> slices_;  // as the pservers declare them
  std::timed_mutex mutex_;
  std::deque<std::shared_ptr<Call>> under_way_;  // the oldest first
  std::string halt_;
  bool left_ = false;
};

// Throws NotFinite, naming the key, unless every float is finite. Gives the largest magnitude.
float check_finite(const std::string& key, const Tensor& value);

}  // namespace cleave
