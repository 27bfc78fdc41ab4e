#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <optional>

#include "engine/train/replay.h"
#include "engine/train/replica_group.h"
#include "engine/train/saver.h"
#include "engine/train/totals.h"
#include "engine/train/way_back.h"
#include "engine/trainer.h"
#include "transpiler/analysis/analysis.h"

namespace cleave {

// A group, and what it takes to give some values of its whole batch.
struct Fetcher {
  Names fetch;
  bool training = false;
  std::unique_ptr<ReplicaGroup> group;
  std::optional<Totals> totals;  // of those without a batch axis, if there are several replicas
};

// What the parts of an open Trainer share.
struct TrainerState {
  TrainerState(Plan transpiled, TrainerOptions given, std::shared_ptr<Job> joined,
               const std::atomic<bool>& preempted);

  [[nodiscard]] const Program& source() const { return plan.source(); }
  [[nodiscard]] Session& session() const { return client.session(); }
  // From a callback of train, a call must not wait for trainers that are at the end of the pass.
  [[nodiscard]] Urgency urgency(Urgency usual = Urgency::kOrdinary) const {
    return inside_pass ? Urgency::kInsidePass : usual;
  }

  // Whether the job can go on without a trainer process, if its data allows.
  [[nodiscard]] bool can_stand_in() const {
    return !session().is_embedded() && !session().is_colocated() && workers.device(0) == nullptr;
  }

  // With `ranks`, it has so many replicas for each of those, and not for this trainer.
  std::unique_ptr<ReplicaGroup> make_group(const Names& kept, bool training, int replicas,
                                           std::vector<int> ranks = {});
  // For train and evaluate. It lasts, and is none of the fetchers', which a callback may run.
  ReplicaGroup& group_for_pass(const Names& kept, bool training);
  // Runs one batch, as a step or not, and gives those temporaries and inputs.
  Feed run(Feed feed, const Names& fetch, bool as_step);
  // Counts the staleness of the push that was just answered.
  void note_push(int64_t pulled_at);

  // PlanClient::jointly, for a call that the user makes.
  std::string jointly(const std::string& call, const std::vector<Value>& values,
                      const std::function<std::string(const PlanClient::Gathered&)>& task);

  // Why no more steps are to be taken, or nothing. Tells the others of this trainer's preemption.
  std::string halt();
  void throw_if_preempted();
  // If this trainer is preempted, and the job can go on without it, this throws. That error is not
  // the job's.
  void try_to_drain();
  // Adds this trainer's preemption, since the job's error can reach another before its halt does.
  [[nodiscard]] std::string with_preemption(const std::string& cause) const;

  Plan plan;
  TrainerOptions options;
  std::shared_ptr<Job> job;
  Workers workers;  // before the client, so that a trainer without its GPU never joins
  PlanClient client;
  // The losses and the metrics.
  Names measured;
  Names measured_in_steps;
  std::list<Fetcher> fetchers;  // the most recently used first
  // Rises whenever values that a pass has pulled ahead may be out of date.
  int64_t changes = 0;
  bool inside_pass = false;
  bool has_loaded = false;        // a checkpoint
  bool resumes_iterable = false;  // none has been trained on since that load
  int64_t told_epoch = 0;         // by Trainer::epoch, since the last call of train
  std::optional<WarmStart> initial_warm_start;
  Stats stats;
  StepTimes times;
  Replay replay{client, options.checkpoint_dir.has_value()};
  Saver saver{*this};
  WayBack way_back{*this};

 private:
  const std::atomic<bool>* preempted_;
  std::map<std::pair<Names, bool>, std::unique_ptr<ReplicaGroup>> pass_groups_;
  bool has_halted_ = false;
};

// Trainer::train.
TrainResult run_training(TrainerState& state, BatchSource& batches, const TrainOptions& options,
                         const std::atomic<bool>& stop_requested);
// Trainer::profile, around a call of train.
StepProfile run_profiled(TrainerState& state, const std::function<void()>& train);

// Trainer::evaluate. A dataset is dealt to the trainers that take part, so all of it is scored.
Metrics run_evaluation(TrainerState& state, BatchSource& batches);

// NaN for each of `measured` if nothing was added.
Metrics to_metrics(const Totals& totals, const Names& measured);

}  // namespace cleave
