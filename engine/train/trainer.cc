#include "engine/trainer.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <mutex>

#include "engine/train/variables.h"
#include "engine/transpile.h"
#include "framework/runtime/interrupt.h"
#include "rpc/client/remote_state.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;
using remote::absolute_folder;

constexpr int kMaxReplicas = 1024;
constexpr const char* kResumes = "\n";

TrainerOptions checked(const TrainerOptions& options) {
  if (options.replicas < 1 || options.replicas > kMaxReplicas) {
    fail("replicas must be from 1 to {}, not {}", kMaxReplicas, options.replicas);
  }
  if (options.overlap && options.mode == Mode::kSync) {
    fail("overlap needs async mode: a sync step reads the result of the one before");
  }
  if (options.checkpoint_every && !options.checkpoint_dir)
    fail("checkpoint_every needs checkpoint_dir");
  if (options.checkpoint_every.value_or(1) < 1) fail("checkpoint_every must be 1 or more");
  if (options.checkpoint_seconds && !options.checkpoint_dir) {
    fail("checkpoint_seconds needs checkpoint_dir");
  }
  if (!(options.checkpoint_seconds.value_or(1) > 0)) {
    fail("checkpoint_seconds must be above 0, not {}", *options.checkpoint_seconds);
  }
  if (options.grow && !options.init_from) fail("grow needs init_from");
  if (options.keep < 1) fail("keep must be 1 or more, not {}", options.keep);
  return options;
}

Cluster cluster_for(const TrainerOptions& options) {
  Cluster cluster = Cluster::from_environment();
  cluster.copies = options.copies.value_or(cluster.copies);
  if (cluster.views.empty()) cluster.views = options.checkpoint_dir.value_or("");
  return cluster;
}

PlanOptions plan_options(const TrainerOptions& options, const Session& session) {
  return {.trainers = session.trainers() * options.replicas,
          .pservers = session.pservers(),
          .mode = options.mode,
          .placement = options.placement,
          .min_block_size = options.min_block_size,
          .max_lead = options.max_lead,
          .bfloat16_wire = options.bfloat16_wire};
}

Names temporaries_among(const Program& program, const Names& fetch) {
  Names names;
  for (const std::string& name : fetch) {
    if (!program.var(name).persistent()) {
      names.push_back(name);
    } else {
      variables::persistent(program, name, false);
    }
  }
  return names;
}

Feed run_and_read(TrainerState& state, Feed feed, const Names& fetch, bool as_step) {
  Feed results = state.run(std::move(feed), temporaries_among(state.source(), fetch), as_step);
  for (const std::string& name : fetch) {
    if (!results.contains(name)) results[name] = remote::read(state.client, name);
  }
  return results;
}

// Gives kResumes, or else the result of any warm start.
std::string start_on_leader(TrainerState& state) {
  const auto& folder = state.options.checkpoint_dir;
  if (folder && remote::claim(state.client, *folder)) {
    remote::load(state.client, remote::latest_save(state.client, *folder), state.source());
    return kResumes;
  }
  const auto& origin = state.options.init_from;
  return origin ? variables::warm_start_on_leader(state, *origin, {}, state.options.grow) : "";
}

}  // namespace

struct Trainer::Shared {
  Shared(std::shared_ptr<Job> given, const TrainerOptions& options)
      : job(given ? std::move(given)
                  : std::make_shared<Job>(cluster_for(options), options.replicas)) {
    const int copies = job->copies();
    if (options.copies.value_or(copies) != copies)
      fail("copies is {}, but this process has joined the job with {}", *options.copies, copies);
  }

  std::recursive_timed_mutex mutex;
  int turns = 0;  // of the thread that holds the mutex
  OwningProcess owner;
  std::shared_ptr<Job> job;
  std::unique_ptr<TrainerState> state;  // null once closed
  std::atomic<bool> stop_requested = false;
  std::atomic<bool> preempted = false;
  // What can still be asked after closing.
  wire::Progress last_progress;
  Stats last_stats;
};

// One call's use of the trainer. A callback of train can take another on the same thread.
class Trainer::Turn {
 public:
  explicit Turn(const Trainer& trainer) : shared_(trainer.shared_.get()) {
    shared_->owner.check_is_this("trainer");
    lock_ = lock_interruptibly(shared_->mutex);
    ++shared_->turns;
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { --shared_->turns; }

  TrainerState& operator*() const {
    if (!shared_->state) fail("the trainer is closed");
    Session::check_not_in_wait();
    return *shared_->state;
  }
  TrainerState* operator->() const { return &**this; }
  [[nodiscard]] wire::Progress progress() const {
    if (!shared_->state) return shared_->last_progress;
    wire::Progress progress = shared_->state->client.progress();
    if (const auto& past = shared_->state->way_back.past()) {
      progress.set_step(past->step());
      progress.set_samples(past->samples());
    }
    return progress;
  }

 private:
  Shared* shared_;
  std::unique_lock<std::recursive_timed_mutex> lock_;
};

Trainer::Trainer(Program program, const TrainerOptions& options, std::shared_ptr<Job> job)
    : shared_(std::make_unique<Shared>(std::move(job), checked(options))),
      replicas_(options.replicas),
      rank_(shared_->job->session().rank()),
      plan_(transpile(std::move(program), plan_options(options, shared_->job->session()))) {
  join(options);
}

Trainer::Trainer(Plan plan, const TrainerOptions& options, std::shared_ptr<Job> job)
    : shared_(std::make_unique<Shared>(std::move(job), checked(options))),
      replicas_(options.replicas),
      rank_(shared_->job->session().rank()),
      plan_(std::move(plan)) {
  if (to_attrs(plan_.options()) != to_attrs(plan_options(options, shared_->job->session()))) {
    fail("the plan was made for other options, or for a job of another size");
  }
  join(options);
}

void Trainer::join(TrainerOptions own) {
  if (own.checkpoint_dir) own.checkpoint_dir = absolute_folder(*own.checkpoint_dir);
  shared_->state = std::make_unique<TrainerState>(plan_, own, shared_->job, shared_->preempted);
  TrainerState& state = *shared_->state;
  state.has_loaded = state.resumes_iterable = state.client.is_returning();
  state.way_back.begin();
  if (!own.checkpoint_dir && !own.init_from) return;
  try {
    const std::string told = state.jointly(
        "resuming", {}, [&](const PlanClient::Gathered&) { return start_on_leader(state); });
    if (told == kResumes) {
      state.has_loaded = state.resumes_iterable = true;
      state.replay.note_resume();
    } else if (!told.empty()) {
      state.initial_warm_start = variables::parse_warm_start(told);
    }
  } catch (...) {
    state.client.leave();
    throw;
  }
}

Trainer::~Trainer() {
  if (shared_->owner.is_another()) {
    std::ignore = shared_.release();  // its threads stayed in the parent
  } else if (shared_->state) {
    try {
      std::uncaught_exceptions() == 0
          ? shared_->state->saver.leave()
          : shared_->state->saver.fail_job("an exception ended its work");
    } catch (const std::exception& error) {
      shared_->state->session().report(error.what());
      shared_->job->abort(error.what());
    }
  }
}

void Trainer::close() {
  if (shared_->owner.is_another()) return;
  const Turn turn(*this);
  if (!shared_->state) return;
  if (shared_->turns > 1) {
    fail("a trainer cannot be closed from inside train or another of its calls: call stop instead");
  }
  TrainerState& state = *turn;
  const absl::Cleanup release = [&] {
    shared_->last_progress = state.client.progress();
    shared_->last_stats = stats();
    shared_->state.reset();
    shared_->job.reset();
  };
  state.saver.leave();
}

void Trainer::abort(const std::string& cause) {
  if (shared_->owner.is_another()) return;
  if (const Turn turn(*this); shared_->state) {
    // Inside another call, a step may be half done.
    shared_->turns > 1 ? shared_->job->abort(cause)
                       : turn->saver.fail_job(turn->with_preemption(cause));
  }
  close();
}

bool Trainer::is_closed() const {
  if (shared_->owner.is_another()) return true;
  const Turn turn(*this);
  return !shared_->state;
}

void Trainer::preempt(bool preempted) { shared_->preempted = preempted; }

std::optional<WarmStart> Trainer::initial_warm_start() const {
  return Turn(*this)->initial_warm_start;
}

void Trainer::stop() { shared_->stop_requested = true; }

int Trainer::threads() const { return Turn(*this)->workers.pool()->threads(); }

int64_t Trainer::steps() const { return Turn(*this).progress().step(); }

int64_t Trainer::samples() const { return Turn(*this).progress().samples(); }

int64_t Trainer::epoch() {
  const Turn turn(*this);
  turn->replay.note_epoch_asked();
  if (const auto& past = turn->way_back.past()) return past->epoch();
  return turn->told_epoch = remote::latest_epoch(turn->client);
}

Stats Trainer::stats() const {
  const Turn turn(*this);
  if (!shared_->state) return shared_->last_stats;
  const TrainerState& state = *shared_->state;
  Stats stats = state.stats;
  std::tie(stats.bytes_sent, stats.bytes_received) = state.job->traffic();
  stats.failovers = state.session().failovers();
  stats.is_replacement = state.client.is_returning();
  stats.exchanges = state.client.exchanges();
  stats.input_seconds = state.times.input;
  stats.compute_seconds = state.times.compute;
  stats.waiting_seconds = state.times.waiting;
  return stats;
}

Feed Trainer::step(Feed feed, const Names& fetch) {
  const Turn turn(*this);
  if (const std::string halt = turn->halt(); !halt.empty()) {
    if (turn->client.progress().unsaved()) turn->saver.save_jointly();
    throw Error(halt);
  }
  ++turn->changes;
  turn->replay.note_step(true);
  turn->job->note_own_batches();
  turn->saver.note_batch(feed);
  Feed results;
  try {
    results = run_and_read(*turn, std::move(feed), fetch, true);
  } catch (const BadBatch&) {
    turn->saver.note_bad_batch();
    throw;
  }
  if (turn->client.progress().save_due()) turn->saver.save_periodically();
  return results;
}

TrainResult Trainer::train(BatchSource& batches, const TrainOptions& options) {
  const Turn turn(*this);
  if (options.epochs < 0) fail("epochs cannot be {}", options.epochs);
  if (options.until_epoch.value_or(0) < 0) fail("until_epoch cannot be {}", *options.until_epoch);
  if (options.max_steps.value_or(0) < 0) fail("max_steps cannot be negative");
  if (turn->replay.is_in_train()) fail("train cannot be called from inside train");
  TrainerState& state = *turn;
  state.replay.enter_train();
  const absl::Cleanup end = [&] {
    state.replay.leave_train();
    state.inside_pass = shared_->stop_requested = false;
  };
  if (const std::optional<TrainResult> done = state.way_back.enter_train(batches)) return *done;
  return run_training(state, batches, options, shared_->stop_requested);
}

StepProfile Trainer::profile(BatchSource& batches, const TrainOptions& options) {
  const Turn turn(*this);
  return run_profiled(*turn, [&] { train(batches, options); });
}

Metrics Trainer::evaluate(BatchSource& batches) { return run_evaluation(*Turn(*this), batches); }

Feed Trainer::predict(Feed feed, const Names& fetch) {
  return run_and_read(*Turn(*this), std::move(feed), fetch, false);
}

Tensor Trainer::read(const std::string& name) {
  const Turn turn(*this);
  return remote::read(turn->client, variables::persistent(turn->source(), name, false).name);
}

Tensor Trainer::read(const std::string& name, std::span<const int64_t> ids) {
  const Turn turn(*this);
  return remote::read_rows(turn->client, turn->source(), name, ids);
}

int64_t Trainer::row_count(const std::string& table) {
  const Turn turn(*this);
  if (!turn->source().var(table).is_table()) fail("'{}' is not a table", table);
  return remote::row_count(turn->client, table);
}

void Trainer::write(const std::string& name, const Tensor& value) {
  variables::write(*Turn(*this), name, value);
}

void Trainer::write(const std::string& name, const Tensor& rows, std::span<const int64_t> ids) {
  variables::write_rows(*Turn(*this), name, rows, ids);
}

void Trainer::save(const fs::path& folder) {
  const Turn turn(*this);
  const std::string call = fmt::format("save('{}')", folder.native());
  turn->jointly(call, {}, [&](const PlanClient::Gathered&) {
    const auto save = [&] { turn->saver.save(absolute_folder(folder)); };
    // Between two calls of train, a restart would put later weights in the place of those saved.
    turn->replay.has_called_train() ? turn->replay.once(call, 0, save) : save();
    return std::string();
  });
}

void Trainer::load(const fs::path& folder) {
  const Turn turn(*this);
  if (turn->replay.is_in_train())
    fail("load cannot be called from inside train, whose place in the data it would change");
  const std::string call = fmt::format("load('{}')", folder.native());
  turn->jointly(call, {}, [&](const PlanClient::Gathered&) {
    turn->replay.once(call, 0, [&] {
      const int64_t resumed = turn->replay.is_replaying() ? turn->client.progress().step() : 0;
      remote::load(turn->client, remote::latest_save(turn->client, absolute_folder(folder)),
                   turn->source());
      if (resumed > 0) {
        turn->session().report(
            fmt::format("{} replaces the {} steps that the job has resumed", call, resumed));
      }
    });
    return std::string();
  });
  turn->has_loaded = turn->resumes_iterable = true;
}

WarmStart Trainer::warm_start(const fs::path& folder, const Names& skip, bool grow) {
  const Turn turn(*this);
  return variables::parse_warm_start(turn->jointly(
      fmt::format("warm_start('{}')", folder.native()), {}, [&](const PlanClient::Gathered&) {
        return variables::warm_start_on_leader(*turn, folder, skip, grow);
      }));
}

}  // namespace cleave
