#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "framework/tables/memory_watch.h"
#include "rpc/cluster/coordinator.h"
#include "rpc/cluster/membership.h"
#include "rpc/server/figures.h"
#include "rpc/server/options.h"
#include "rpc/server/served_plan.h"

namespace cleave {

// A pserver process, as a state machine: it admits one job's trainers, serves the plans that they
// bring, and ends when they have left or the job has failed. No message makes it throw.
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
  [[nodiscard]] PserverFigures figures() const;
  // The job's first error, or empty.
  [[nodiscard]] const std::string& failure() const { return failure_; }

 private:
  // A request that cannot be answered yet.
  struct Held {
    LinkEvent event;
    Seconds since;
  };

  [[nodiscard]] bool must_wait(const Held& held) const;
  void release_held();
  void take(LinkEvent event);

  [[nodiscard]] ServedPlan& plan_of(int rank, uint64_t number);
  [[nodiscard]] bool goes_on_without(int rank) const;
  [[nodiscard]] std::string describe_wait() const;
  [[nodiscard]] std::string describe_status() const;
  [[nodiscard]] int64_t table_bytes() const;
  [[nodiscard]] std::string check_memory();
  // Whether the job can do without this trainer, and has another.
  [[nodiscard]] bool can_lose(int rank) const;

  void dispatch(Link link, Message message);
  void serve(Link link, Message request);
  // False if the reply is left to someone else.
  bool serve_trainer(int rank, Message& request, Message& reply);
  void admit(Link link, const wire::Hello& hello);
  void command(int rank, const Message& request, Message& reply);
  void join(int rank, const Message& request, Message& reply);
  void add_plan(uint64_t number, Program program, std::string description);
  void on_failure(int rank, const std::string& cause);
  void on_lost(Link link, const std::string& reason);
  void lose(int rank, const std::string& reason);
  void stop_with(const std::string& failure);
  void advance();
  void end(const std::string& failure);
  // For a failure that is another process's.
  void follow(const std::string& failure);

  Network* network_;
  PserverOptions options_;
  const OpRegistry* registry_;
  MemoryWatch memory_{options_.memory_limit};
  bool knows_place_;
  Membership members_;
  Coordinator coordinator_;
  std::map<uint64_t, std::unique_ptr<ServedPlan>> plans_;
  std::vector<Held> held_;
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
