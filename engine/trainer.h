#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/bad_batch.h"
#include "engine/data/batch_source.h"
#include "engine/job.h"
#include "framework/runtime/device.h"
#include "transpiler/plan.h"

namespace cleave {

struct TrainerOptions {
  Mode mode = Mode::kSync;
  int replicas = 1;  // parts of each batch, each of them a trainer of the plan
  // Async only: the next step starts while the last push is under way.
  bool overlap = false;
  std::optional<int64_t> max_lead;
  Placement placement = Placement::kBalanced;
  int64_t min_block_size = PlanOptions().min_block_size;
  // Resumes from this folder if it has a checkpoint. Saves to it as it goes, when `train` ends, and
  // when the trainer is closed or aborted.
  std::optional<std::filesystem::path> checkpoint_dir;
  std::optional<int64_t> checkpoint_every;  // steps, in the place of saves by time
  int keep = 1;
  // `train` counts a batch that gives NaN and goes on, instead of throwing BadBatch.
  bool skip_non_finite = false;
  // Steps round the values and gradients that cross the network. Pservers keep float32.
  bool bfloat16_wire = false;
  DeviceOptions device;
  // The longest time between saves. By default they come after a second, and then less often, up to
  // every ten minutes, or as seldom as keeps them within 2% of the run.
  std::optional<double> checkpoint_seconds;
  // A warm start that only a job with no checkpoint of its own makes.
  std::optional<std::filesystem::path> init_from;
  bool grow = false;  // as in Trainer::warm_start, for `init_from`
  // That compute, for all replicas together. By default, this process's share of its host's cores,
  // and at least one for each replica. The number changes no bit.
  std::optional<int> threads;
  // As in Cluster, for a job that the trainer joins by itself. A job that is given must have them.
  std::optional<int> copies;
};

using Metrics = std::map<std::string, double>;

struct Event {
  enum Kind : uint8_t { kProgress, kEpochEnd };

  Kind kind = kProgress;
  int64_t step = 0;
  int64_t epoch = 0;    // the passes over this data that were complete before this one
  int64_t samples = 0;  // in this call, over all trainers
  double seconds = 0;
  // Of the pass so far: this process's batches, and at its end every trainer's. Of a stream: every
  // trainer's latest batches, each as it was scored before it was learnt.
  Metrics metrics;
};

struct TrainOptions {
  int64_t epochs = 1;                // this call's passes
  std::optional<int64_t> max_steps;  // of the job
  // In sync mode the trainers that still step get progress events at the same steps, so the
  // callback can make joint calls.
  std::function<void(const Event&)> on_event;
  double report_seconds = 0.5;
  // In the place of `epochs`: the passes over this data in all, across restarts.
  std::optional<int64_t> until_epoch;
  // Trains from its beginning on a pass that the checkpoint left unfinished. Batches with no
  // identity are taken to be the same data as before.
  bool restart_pass = false;
  // The metrics of a stream's events are over about so many of its latest samples.
  int64_t window = 100'000;
};

struct TrainResult {
  int64_t steps = 0;    // in this call
  int64_t samples = 0;  // in this call, over all trainers
  double seconds = 0;
  bool stopped = false;  // by `stop` or max_steps, before the last pass was complete
};

// Of this process.
struct Stats {
  int64_t bytes_sent = 0;  // over gRPC
  int64_t bytes_received = 0;
  int64_t exchanges = 0;
  int64_t skipped_batches = 0;
  int64_t failovers = 0;        // of the job's pservers, as far as it has heard
  bool is_replacement = false;  // it has taken the place of a trainer that the job had lost
  // The steps that were applied between a batch's pull and its push.
  double mean_staleness = 0;
  int64_t max_staleness = 0;
  // What this process's steps have taken so far.
  int64_t steps = 0;
  double input_seconds = 0;  // reading batches and finding their distinct ids
  double compute_seconds = 0;
  double waiting_seconds = 0;  // sending, and waiting for the pservers' answers
};

// Times are those of one step, by the clock. Ops that ran side by side share theirs.
struct StepProfile {
  struct Op {
    std::string type;
    std::string output;
    double seconds = 0;
    bool is_product = false;
    double share_of_peak = 0;  // of peak_flops for a product, and otherwise of peak_bytes
  };

  int64_t steps = 0;
  int threads = 0;
  double seconds = 0;
  double pserver_seconds = 0;  // sending, and waiting for the pservers' answers
  double peak_flops = 0;       // a second, on all the threads, with the data in cache
  double peak_bytes = 0;
  std::vector<Op> ops;  // the slowest first
};

struct WarmStart {
  Names loaded;
  std::map<std::string, std::string> left;  // with the reason
  // The parameters that `grow` has rearranged or added, and how.
  std::map<std::string, std::string> grown;
};

// Trains a program alone, on threads or as one process of a job. Thread-safe: calls take turns.
//
// train, evaluate, write, save, load, warm_start and, in sync mode, step are joint calls: every
// trainer process makes them. docs/training.md says what happens when their data is uneven.
class Trainer {
 public:
  // With no job, the environment says where to train.
  explicit Trainer(Program program, const TrainerOptions& options = {},
                   std::shared_ptr<Job> job = nullptr);
  // Saves transpiling again. Throws unless the plan is the one for these options and this job.
  Trainer(Plan plan, const TrainerOptions& options, std::shared_ptr<Job> job);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int world_size() const { return plan_.options().trainers / replicas_; }
  [[nodiscard]] int threads() const;
  // Of the job, as this trainer last heard.
  [[nodiscard]] int64_t steps() const;
  [[nodiscard]] int64_t samples() const;
  // The complete passes over the data that was trained on last.
  [[nodiscard]] int64_t epoch();
  [[nodiscard]] Stats stats() const;

  // Fetched values are of this process's batch, and parameters are read after the step.
  Feed step(Feed feed, const Names& fetch = {});
  TrainResult train(BatchSource& batches, const TrainOptions& options = {});
  // Trains as `train` does, and times each op of this process.
  StepProfile profile(BatchSource& batches, const TrainOptions& options = {});
  // Ends `train` on every trainer after the next step. Any thread can call it at any time.
  void stop();
  // For a signal handler. `train`, `step` and `evaluate` soon throw on every trainer, the first two
  // once the job has saved. A trainer that is alone can go on after preempt(false).
  void preempt(bool preempted = true);
  // The losses and metrics over every trainer's batches; NaN where undefined.
  Metrics evaluate(BatchSource& batches);
  Feed predict(Feed feed, const Names& fetch);

  // A parameter, a slot or other state; or rows of one, as training would read them.
  Tensor read(const std::string& name);
  Tensor read(const std::string& name, std::span<const int64_t> ids);
  int64_t row_count(const std::string& table);
  // Trainer 0's value counts.
  void write(const std::string& name, const Tensor& value);
  // All trainers' rows are united; two different rows for one id are an error.
  void write(const std::string& name, const Tensor& rows, std::span<const int64_t> ids);

  void save(const std::filesystem::path& folder);
  void load(const std::filesystem::path& folder);
  // Loads the parameters, with their slots, that the checkpoint has with the same name and type
  // and that match none of the glob patterns. The step count and the rates stay as they are.
  // With `grow`, a layer that gained inputs keeps its old weights and starts the new ones at zero.
  // It then throws, and changes nothing, unless the predictions stay those of the checkpoint.
  WarmStart warm_start(const std::filesystem::path& folder, const Names& skip = {},
                       bool grow = false);

  [[nodiscard]] bool is_closed() const;
  // What `init_from` loaded, unless the job resumed instead.
  [[nodiscard]] std::optional<WarmStart> initial_warm_start() const;

  // Leaves the plan, so that the other trainers go on without this one. The last to leave saves to
  // checkpoint_dir. Throws, once it has left, if that or a periodic save has failed.
  void close();
  // Saves to checkpoint_dir, fails the job, and tells every process why.
  void abort(const std::string& cause);

 private:
  class Turn;
  struct Shared;

  void join(TrainerOptions own);

  std::unique_ptr<Shared> shared_;
  int replicas_;
  int rank_;
  Plan plan_;
};

}  // namespace cleave
